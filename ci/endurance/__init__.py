"""The soak. See ci/soak."""
