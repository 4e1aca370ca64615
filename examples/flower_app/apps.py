"""Both apps only carry bytes: the manifest says what is trained, and each site's `hushgrad join` does the work."""

from hushgrad.flower import client_app, server_app

server = server_app()
client = client_app()
