# Shakespeare's plays, about 1 MB.
defaults: [text, _self_]

path: Trelis/tiny-shakespeare
column: Text
val_fraction: 0.1
