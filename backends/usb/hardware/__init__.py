"""The USB backends for real devices, on pyusb and libusb."""
