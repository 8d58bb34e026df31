"""Access to Qiskit devices: calibration, transpilation and job submission.

This code is a separate package so that the domain packages do not import Qiskit.
"""
