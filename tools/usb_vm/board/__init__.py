"""An emulated USB data-acquisition board, which runs as a FunctionFS gadget inside the test VM."""
