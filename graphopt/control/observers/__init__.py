"""Designs the controller from which training begins, if it sees only measurements or must leave no offset.

incentives          finds how far the stage cost works against `track`
full_state          states the easier problem in which the states and the loads are in sight
linear_model        fits a model to the runs of a controller for that problem, and gives its Kalman filter
first_controller    puts the filter in front of that controller, and adds the integrators
integral_action     connects those to the network
"""
