# Logistic regression on Reuters-21578 R8 (earn against the rest).
# docs/papers.md#logistic-regression describes the two files.
compare:
  name: logistic-reuters
  configs:
    - logistic-libsvm
    - data.train_file: data/reuters.train.bz2
      data.test_file: data/reuters.test.bz2
      trainer.max_epochs: 10
      trainer.val_check_interval: 2
  seeds: 5
  tuning_seeds: 2
  grid: {model.learning_rate: [0.1, 0.3, 1.0, 3.0, 10.0, 30.0]}
