# Your own images, in train/<class>/ and val/ or test/; needs --data.root.
data:
  class_path: lightning_sdr.data.ImageFolderDataModule
  prior_init_args: keep # The recipe's batch size, augmentation and normalisation stay.
  init_args:
    root: ???
