"""The code that controls running daemons, shared by the `zmq` backends of the edge and mesh domains."""
