"""Runs other libraries' models through moefuse. Importing this imports none of those libraries."""
