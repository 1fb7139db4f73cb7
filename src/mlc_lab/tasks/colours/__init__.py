"""The colour task of Lake & Baroni (2023). Only this package imports its grammar."""
