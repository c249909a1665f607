# Overlay: run the training steps through torch.compile. The first steps take minutes.
#
#   td fit --config quickstart --config compile
compile: true
