"""What turns reports into an exit status: `opblame.toml`, waivers, baselines and the gate."""
