"""ldpaudit inside scikit-learn: a transformer that adds the noise, and a scorer for searches."""
