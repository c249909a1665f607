# Overlay: run the training steps through torch.compile, and on a GPU replay them as CUDA graphs.
# The first steps take minutes.
#
#   td fit --config quickstart --config compile
compile: true
