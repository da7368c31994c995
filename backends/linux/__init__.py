"""The Linux backend. `inside` runs in processes of its own; the rest runs in the broker."""
