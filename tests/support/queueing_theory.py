"""Textbook formulas for the mean sojourn time (waiting plus service) of a queue."""

from math import factorial


def compute_mg1_sojourn_time_s(load, service_rate, service_scv):
    """Return the mean sojourn time of an M/G/1 queue, by the Pollaczek-Khinchine formula.

    `load` is the arrival rate. `service_scv` is the squared coefficient of variation of the service time.
    """
    return 1 / service_rate + load * (1 + service_scv) / service_rate**2 / (2 * (1 - load / service_rate))


def compute_mmc_sojourn_time_s(load, service_rate, worker_count):
    """Return the mean sojourn time of an M/M/c queue, by the Erlang C formula.

    `load` is the arrival rate. Each of the `worker_count` workers serves `service_rate` tasks per second.
    """
    offered_erlangs = load / service_rate
    all_busy_weight = offered_erlangs**worker_count / factorial(worker_count) / (1 - offered_erlangs / worker_count)
    some_idle_weight = sum(offered_erlangs**busy_count / factorial(busy_count) for busy_count in range(worker_count))
    wait_probability = all_busy_weight / (all_busy_weight + some_idle_weight)
    return 1 / service_rate + wait_probability / (worker_count * service_rate - load)
