"""The USB backends: a simulated bus, and a real one through pyusb or libusb."""
