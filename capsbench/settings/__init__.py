"""What an experiment is: its settings, the presets, and studies over them. Free of torch."""
