"""Training for a controller that sees only measurements, or must leave no offset.

preparation         runs the next four in turn
full_state          states the easier problem in which the states and the loads are in sight
linear_model        fits a model to the runs of a controller for that problem, and gives its Kalman filter
first_controller    puts the filter in front of that controller, and adds the integrators
setup               chooses the runs of training
recurrent_network   makes the network's weights and the observer's gains the variables of one graph
offsets             charges that graph's runs for their offsets
"""
