"""How a Confinement is enforced. `interface` says what a backend is."""
