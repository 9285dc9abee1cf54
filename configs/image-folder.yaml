# Your own images, in train/<class>/ and val/ or test/; needs --data.root.
data:
  class_path: lightning_sdr.data.ImageFolderDataModule
  init_args:
    root: ???
