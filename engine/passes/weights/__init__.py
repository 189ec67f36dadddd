"""The passes that know weight formats, from choosing one to packing it for a device."""
