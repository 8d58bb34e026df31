"""The executors that evaluate and differentiate the variational circuit."""
