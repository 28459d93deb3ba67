"""The function that the process pool's tests call."""

import os
import sys
import time


def evaluate(expression):
    return eval(expression, {"os": os, "sys": sys, "time": time})
