run_sweep = run_battery = None
