"""From a model to its precision knobs, and from a route to the converted model.

`space.PrecisionSpace` takes a `request.PrecisionRequest` through the first four steps, once for a run. Each trial then
takes the fifth, through `conversion.write_model`.

1. Find operators. `operators` finds the heavy ones, once `hidden_weights` and `products` have normalised rarer
   spellings. `angles` finds what must stay in float32. `network` holds the graph with these facts.
2. Cut regions. `model_regions` makes a `region.Region` of each of the `cuts`, which follow `roles` and get `names`.
3. Calibrate. `calibrated_model` applies the `folds`, writes the graph in the `opsets` that are needed, runs the
   `calibration` with its `histogram`, and stores the `plan`.
4. Measure hints. `sensitivity` gives each region's loss, and `time_hints` guesses its time from a format's `speed`.
5. Convert. `conversion` applies the `rewrites` that the table in `formats` gives for each value. `format_choice` says
   which rows of that table a run may use.

Only `request` and `region` are light enough for the parent process.
"""
