"""The agents of the mesh domain: heuristic and learned offloading policies."""
