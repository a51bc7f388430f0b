perplexity:
  _target_: lmexp.evals.Perplexity
  every: 500 # steps; null for only after the last one
  path: null # a file, folder, glob or hub name; null for WikiText-2
  subset: null # of a hub data set
  split: test # of a hub or saved data set
  column: text # of records
  window: auto # tokens that the model sees at once: the length that it was made for, up to 2048
  stride: null # tokens between windows; null for the window, so that they do not overlap
  limit: null # windows; null for all
