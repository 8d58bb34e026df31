"""The input features of the policy and value networks that learn to schedule quantum tasks."""
