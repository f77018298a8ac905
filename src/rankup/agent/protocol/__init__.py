"""What agents say to each other, to their ranks and to the client, as typed values.

The codec reads these modules' annotations at run time, so they are spelled as Python 3.8 can evaluate them.
"""
