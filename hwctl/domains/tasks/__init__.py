"""Code shared by the edge and mesh domains, in which tasks arrive, queue and run at named nodes."""
