"""Neural network modules: the actor, the quantile critics, the observation encoder and normalization."""
