"""Reinforcement learning algorithms (PPO, DQN, A2C and A3C) that work with any `Problem` and any scoring network."""
