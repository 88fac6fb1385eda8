"""Feature scaling and whitening."""
