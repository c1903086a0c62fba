"""RooStats' MCMCCalculator on a counting card. It runs in any Python that has ROOT.

Standard input is JSON with each bin's count and mean, and the gmN counts; the output is the
limit, its error and the seconds spent.
"""

import json
import statistics
import sys
import time

import ROOT

ROOT.RooMsgService.instance().setGlobalKillBelow(ROOT.RooFit.ERROR)
card = json.load(sys.stdin)
space = ROOT.RooWorkspace()
space.factory(f"r[1,0,{5 * card['limit']}]")
names = list(card["sidebands"])
for name, count in card["sidebands"].items():
    normal = f"Gaussian::c_{name}({name}[0,-7,7],0,1)"
    space.factory(
        normal
        if count is None
        else f"Poisson::c_{name}({round(count)},{name}[{count + 1},0,{6 * count + 10}])"
    )
for i, (count, mean) in enumerate(card["bins"]):
    space.factory(f"expr::mean{i}('{mean}',{','.join(['r', *names])})")
    space.factory(f"Poisson::p{i}(n{i}[{count},0,1e6],mean{i})")
parts = [f"p{i}" for i in range(len(card["bins"]))] + [f"c_{name}" for name in names]
space.factory(f"PROD::model({','.join(parts)})")
config = ROOT.RooStats.ModelConfig("config", space)
config.SetPdf("model")
config.SetParametersOfInterest("r")
config.SetNuisanceParameters(",".join(names))
config.SetObservables(",".join(f"n{i}" for i in range(len(card["bins"]))))
data = ROOT.RooDataSet("data", "", config.GetObservables())
data.add(config.GetObservables())
proposal = ROOT.RooStats.SequentialProposal(8)
limits, start = [], time.perf_counter()
while len(limits) < 10 or time.perf_counter() - start < card["seconds"]:
    calculator = ROOT.RooStats.MCMCCalculator(data, config)
    calculator.SetProposalFunction(proposal)
    calculator.SetConfidenceLevel(0.95)
    calculator.SetLeftSideTailFraction(0)
    calculator.SetNumIters(100_000)
    calculator.SetNumBurnInSteps(500)
    limits.append(calculator.GetInterval().UpperLimit(space.var("r")))
error = statistics.stdev(limits) / len(limits) ** 0.5
print(json.dumps([statistics.mean(limits), error, time.perf_counter() - start]))
