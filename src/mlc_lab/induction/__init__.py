from mlc_lab.induction.learning import induce
