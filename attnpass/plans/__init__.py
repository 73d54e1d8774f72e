"""Plans: what a mask's values say on one call. `sharing` makes each once per call, and `reuse` keeps it longer."""
