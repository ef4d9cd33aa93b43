"""The engine of event chains.

`cell_geometry` sets up the cells of a sweep, `collision_search` finds the next collision of the
moving particle, `dynamics` flies and collides it, and `event_loop` repeats those steps.
"""
