"""Gymnasium and PettingZoo environments for the training problems. Importing this package registers them."""

from importlib.util import find_spec

import gymnasium

gymnasium.register("hwctl/Edge-v0", "hwctl.gym.edge:EdgeEnv")
gymnasium.register("hwctl/Quantum-v0", "hwctl.gym.quantum:QuantumEnv")
if find_spec("pettingzoo"):  # the `learn` extra installs it only on the Python versions that it supports
    import pettingzoo

    pettingzoo.register("aec", "hwctl/Mesh-v0", "hwctl.gym.mesh:MeshEnv")
