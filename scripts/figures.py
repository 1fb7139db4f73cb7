def save_training_curve(*a,**k): pass
