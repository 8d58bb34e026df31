"""The features, actions and random clusters of the edge training problem."""
