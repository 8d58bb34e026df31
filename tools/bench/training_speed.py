"""Compare the training speed of `ppo` and sb3-contrib's MaskablePPO on the rig `quantum`.

The measures are steps per second, and the time to reach the score of the `value-density` heuristic.
"""

import tempfile
from pathlib import Path
from time import perf_counter

import gymnasium
import numpy as np
import torch
from sb3_contrib import MaskablePPO
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

import hwctl
from hwctl.agents.learn.settings import Ppo
from hwctl.cli.display import print_table
from hwctl.core.seeds import split_seed
from hwctl.execution import trainer

SEED_COUNT = 100
BASELINE_EVALUATION_COUNT = 4
PPO_DEFAULTS = Ppo()
MATCHED_SETTINGS = {
    "env_count": PPO_DEFAULTS.episodes,
    "n_steps": PPO_DEFAULTS.rollout,
    "batch_size": PPO_DEFAULTS.batch,
    "n_epochs": PPO_DEFAULTS.epochs,
    "learning_rate": PPO_DEFAULTS.learning_rate,
    "width": PPO_DEFAULTS.width,
}
WIDER_SETTINGS = {
    "env_count": 64,
    "n_steps": 128,
    "batch_size": 1024,
    "n_epochs": 4,
    "learning_rate": 2e-3,
    "width": 128,
}
BASELINE_TRIALS = [
    ("as ppo", MATCHED_SETTINGS, 120),
    ("wider", WIDER_SETTINGS, 60),
    ("wider", WIDER_SETTINGS, 120),
]
"""The label, the settings and the budget in seconds of each MaskablePPO training."""


def make_vector_env(env_count: int) -> DummyVecEnv:
    rig = hwctl.load_rig("quantum")
    return DummyVecEnv([lambda: gymnasium.make("hwctl.gym:hwctl/Quantum-v0", rig=rig).unwrapped] * env_count)


def make_baseline(env_count: int, width: int, **settings: float) -> MaskablePPO:
    policy_kwargs = {"net_arch": {"pi": [width] * 2, "vf": [64, 64]}, "activation_fn": torch.nn.ReLU}
    env = VecNormalize(make_vector_env(env_count), norm_obs=False)
    return MaskablePPO(
        "MultiInputPolicy", env, gae_lambda=0.9, ent_coef=0.003, policy_kwargs=policy_kwargs, seed=0, **settings
    )


def evaluate_baseline(model: MaskablePPO) -> float:
    """Return the mean weighted success rate of the MaskablePPO `model`, on the workloads that `evaluate_agent` uses."""
    vector_env = make_vector_env(SEED_COUNT)
    vector_env.reset()
    first_observations = [
        env._build_observation(env.problem.reset(split_seed(seed).workload)) for seed, env in enumerate(vector_env.envs)
    ]
    observations = {
        key: np.stack([observation[key] for observation in first_observations]) for key in first_observations[0]
    }
    first_episode_scores: dict[int, float] = {}
    while len(first_episode_scores) < SEED_COUNT:
        actions, _ = model.predict(observations, deterministic=True, action_masks=observations["action_mask"] > 0)
        observations, _, dones, infos = vector_env.step(actions)
        for env_index in np.flatnonzero(dones):
            first_episode_scores.setdefault(env_index, infos[env_index]["weighted_success_rate"])
    return float(np.mean(list(first_episode_scores.values())))


def benchmark_baseline(settings: dict[str, float], budget_s: float, target_score: float) -> tuple[str, ...]:
    """Train MaskablePPO until it reaches `target_score` or has used `budget_s` seconds.

    Return three table cells: the steps per second, the training time and the best score. The time excludes the
    evaluations. The learning rate decays linearly over the budget, as in hwctl's `ppo` agent.
    """
    training_s = 0.0
    scores = []

    def get_learning_rate(_progress_remaining: float) -> float:
        return settings["learning_rate"] * (1 - training_s / budget_s)

    model = make_baseline(**settings | {"learning_rate": get_learning_rate})
    while training_s < budget_s and max(scores, default=0) < target_score:
        start_s = perf_counter()
        model.learn(1, reset_num_timesteps=False)
        training_s += perf_counter() - start_s
        if training_s > (len(scores) + 1) * budget_s / BASELINE_EVALUATION_COUNT:
            scores.append(evaluate_baseline(model))
    time_text = f"{training_s:.0f} s" if max(scores) >= target_score else f"not in {training_s:.0f} s"
    return f"{model.num_timesteps / training_s:,.0f}", time_text, f"{max(scores):.3f}"


def benchmark_ppo(seed: int, output_directory: Path, target_score: float) -> tuple[str, ...]:
    """Train the `ppo` agent repeatedly, with increasing time budgets, until its score reaches `target_score`.

    Each attempt starts from scratch. The budgets range from 3 s to 24 s.

    Return three table cells for the last attempt: the steps per second, the training time and the score. The time is
    "never" if no attempt reached `target_score`.
    """
    checkpoint_path = output_directory / "ppo"
    for budget_s in (3, 4, 6, 8, 12, 16, 24):
        training_result = hwctl.train(
            "quantum", agent="ppo", minutes=budget_s / 60, seed=seed, out=checkpoint_path, force=True
        )
        score = evaluate_agent(f"ppo@{training_result.checkpoint}")
        if score >= target_score:
            break
    training_s = training_result.curve[-1].training_s
    time_text = f"{training_s:.1f} s" if score >= target_score else "never"
    return f"{training_result.steps / training_s:,.0f}", time_text, f"{score:.3f}"


def evaluate_agent(agent_spec: str) -> float:
    [sweep_point] = hwctl.compare("quantum", agents=[agent_spec], seeds=SEED_COUNT).points
    return sweep_point.agents[agent_spec]["weighted_success_rate"].mean


def main() -> None:
    torch.set_num_threads(1)
    trainer.EVALUATION_COUNT = 1
    target_score = evaluate_agent("value-density")
    with tempfile.TemporaryDirectory() as directory_name:
        output_directory = Path(directory_name)
        hwctl.train("quantum", agent="ppo", steps=1, out=output_directory / "warmup")  # so that no import is timed
        rows = [(f"ppo, seed {seed}", *benchmark_ppo(seed, output_directory, target_score)) for seed in range(3)]
    for label, settings, budget_s in BASELINE_TRIALS:
        rows.append((f"MaskablePPO, {label}", *benchmark_baseline(settings, budget_s, target_score)))
    headings = ("", "steps per second", "time to that score", "best score")
    print_table(f"value-density scores {target_score:.3f}", headings, rows)


if __name__ == "__main__":
    main()
