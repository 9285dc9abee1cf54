# Logistic regression on Ken Lang's 20 Newsgroups (sci.*, comp.* and misc.* against the rest).
# docs/papers.md#logistic-regression describes the two files.
compare:
  name: logistic-news20
  configs:
    - logistic-libsvm
    - data.train_file: data/news20.train.bz2
      data.test_file: data/news20.test.bz2
      trainer.max_epochs: 5
      trainer.val_check_interval: 2
  seeds: 5
  tuning_seeds: 2
  grid: {model.learning_rate: [0.1, 0.3, 1.0, 3.0, 10.0, 30.0]}
