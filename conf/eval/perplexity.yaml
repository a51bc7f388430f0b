# Perplexity on a text, by default WikiText-2.
perplexity:
  _target_: lmexp.evals.Perplexity
  every: 500
  path: null # the text: a file, folder, glob or hub name. `null` is WikiText-2
  subset: null # the subset of a hub data set
  split: test # the split of a hub data set, or of a data set that was saved with its splits
  column: text # the field of each record that holds the text
  window: auto # the most tokens that the model sees at once. `auto` is the length that the model was made for, up to 2,048
  stride: null # the tokens from the start of one window to the next. `null` makes the windows adjoin
  limit: null # score only the first so many windows
