"""Everything that knows the private names of Dynamo, AOTAutograd and Inductor.

Dynamo is made to see a DTensor as a plain tensor of the global shape. It then traces and guards exactly the
single-device program, the same on every rank, and no op can fail for its placements.
"""
