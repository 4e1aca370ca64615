"""Federated training: rounds, clients, the server and its aggregators."""
