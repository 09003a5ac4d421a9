from pocketfed.models.lowering.ir.arithmetic import add, sum_over

RULES = {
    "BiasAdd": lambda x, bias: add(x, bias),
    "BiasAddGrad": lambda grad: sum_over(grad, range(grad.rank - 1)),
}
