"""The agents of the USB domain, which divide the host's bus time among endpoints."""
