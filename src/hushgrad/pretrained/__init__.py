"""Pretrained models, and the sources of text, chats and images that are trained on them."""
