"""What is reported: the expected reward, averaged over the hyperparameters that the data allow."""
