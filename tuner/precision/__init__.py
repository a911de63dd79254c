"""From a model to its precision knobs, and from a route to the converted model.

`space.PrecisionSpace` takes a `request.PrecisionRequest` through the first four steps, once for a run. Each trial then
takes the fifth, through `conversion.write_model`.

1. Find operators. `operators` finds the heavy ones, once `fused_nodes`, `hidden_weights` and `products` have
   normalised rarer spellings. `attention`, `enclosed`, `tables` and `trained` each know one special kind. `angles`
   finds what must stay in float32. `network` holds the graph with these facts.
2. Cut regions. `model_regions` makes a `region.Region` of each of the `cuts`, which follow `roles` and
   `convolution_runs` and get `names`. `coverage` says what no region holds.
3. Calibrate. `calibrated_model` applies the `folds`, which also cancel `transposes`, writes the graph in the `opsets`
   that are needed, runs the `calibration` with its `histogram`, and stores the `plan`. `unchecked` keeps from
   a search what the samples do not run.
4. Measure hints. `sensitivity` gives each region's loss, through a `simulation` for a GPU's formats, and `time_hints`
   guesses its time from a format's `speed`.
5. Convert. `conversion` applies the `rewrites` that the table in `formats` gives for each value. `format_choice` says
   which rows of that table a run may use, and `rounded_weights` keeps weights for later trials.

Only `request` and `region` are light enough for the parent process.
"""
