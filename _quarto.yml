project:
  type: website
  output-dir: _docs
  resources:
    - fonts/*

format:
  html:
    theme: default
    css: styles.css
    include-after-body: scrolling.html
    html-math-method: mathml
    toc: true
    toc-depth: 2
    toc-expand: true
    code-overflow: wrap
    grid:
      body-width: 900px

filters: [fold.lua]
bibliography: references.bib

execute:
  enabled: false

website:
  title: wide_stoch_pac
  page-navigation: true
  search: true
  sidebar:
    style: docked
    collapse-level: 1
    contents:
      - text: Start here
        href: index.ipynb
      - section: The paper
        contents:
          - 1_paper/00_method.ipynb
          - 1_paper/00a_playground.ipynb
          - 1_paper/00b_notation.ipynb
          - 1_paper/00c_results.ipynb
          - 1_paper/01_network.ipynb
          - 1_paper/02_moments.ipynb
          - 1_paper/03_gaussian_limit.ipynb
          - 1_paper/04_initialisation.ipynb
          - 1_paper/06_pac_bayes.ipynb
          - 1_paper/06a_staircase.ipynb
          - 1_paper/07_zero_one_loss.ipynb
          - 1_paper/08_many_classes.ipynb
          - 1_paper/09_objectives.ipynb
          - 1_paper/10_training.ipynb
          - 1_paper/10a_lazy_training.ipynb
          - 1_paper/11_certification.ipynb
          - 1_paper/11a_samplers.ipynb
          - 1_paper/12_toy.ipynb
          - 1_paper/13_tables.ipynb
          - 1_paper/14_errata.ipynb
          - 1_paper/15_related_work.ipynb
          - 1_paper/16_conclusion.ipynb
      - section: Beyond the paper
        contents:
          - 2_beyond/01_biases.ipynb
          - 2_beyond/02_trained_stds.ipynb
          - 2_beyond/03_activations.ipynb
          - 2_beyond/04_depth.ipynb
          - 2_beyond/05_priors.ipynb
          - 2_beyond/06_features.ipynb
          - 2_beyond/07_scattering.ipynb
          - 2_beyond/07a_convolutions.ipynb
          - 2_beyond/07b_family.ipynb
          - 2_beyond/07c_binomial_limit.ipynb
          - 2_beyond/08_learnt_priors.ipynb
          - 2_beyond/08_splitting.ipynb
          - 2_beyond/08a_presets.ipynb
          - 2_beyond/08a_statements.ipynb
          - 2_beyond/08b_one_network.ipynb
          - 2_beyond/08c_tables.ipynb
          - 2_beyond/08d_shaped.ipynb
          - 2_beyond/08e_inequalities.ipynb
          - 2_beyond/08f_channels.ipynb
          - 2_beyond/08g_any_architecture.ipynb
          - 2_beyond/08h_guarantees.ipynb
          - 2_beyond/08i_regression.ipynb
          - 2_beyond/08j_peers.ipynb
          - 2_beyond/08k_compression.ipynb
          - 2_beyond/09_records.ipynb
          - 2_beyond/10_fast_path.ipynb
          - 2_beyond/11_speed.ipynb
      - section: Guides
        contents:
          - 3_guides/01_table.ipynb
          - 3_guides/01a_decisions.ipynb
          - 3_guides/02_text.ipynb
          - 3_guides/02a_pictures.ipynb
          - 3_guides/03_own_loop.ipynb
          - 3_guides/03a_own_network.ipynb
          - 3_guides/03b_sweeps.ipynb
          - 3_guides/03c_large_data.ipynb
          - 3_guides/04_promises.ipynb
          - 3_guides/05_scikit_learn.ipynb
          - 3_guides/06_verify.ipynb
          - 3_guides/06a_ship.ipynb
          - 3_guides/07_format.ipynb
          - 3_guides/08_reference.ipynb
          - 3_guides/09_contributing.ipynb
          - 3_guides/10_new.ipynb
      - section: The library
        contents:
          - section: Foundations
            contents:
              - 4_library/base/checks.ipynb
              - 4_library/base/doubts.ipynb
              - 4_library/base/names.ipynb
              - 4_library/base/files.ipynb
              - 4_library/base/stages.ipynb
              - 4_library/base/memory.ipynb
              - 4_library/base/measurements.ipynb
              - 4_library/base/unpacking.ipynb
              - 4_library/base/runtime.ipynb
              - 4_library/base/precision.ipynb
              - 4_library/base/text.ipynb
              - 4_library/base/token_ids.ipynb
              - 4_library/base/mapped.ipynb
              - 4_library/base/streaming.ipynb
          - section: Bounds
            contents:
              - 4_library/bounds/certificate.ipynb
              - 4_library/bounds/fixed_certificate.ipynb
              - 4_library/bounds/chosen_inequality.ipynb
              - 4_library/bounds/charges.ipynb
              - 4_library/bounds/gap.ipynb
          - section: Guarantees
            contents:
              - 4_library/guarantees/base.ipynb
              - 4_library/guarantees/kinds.ipynb
              - 4_library/guarantees/mean_loss.ipynb
              - 4_library/guarantees/rules.ipynb
              - 4_library/guarantees/request.ipynb
              - 4_library/guarantees/counting.ipynb
              - 4_library/guarantees/thresholds.ipynb
              - 4_library/guarantees/certificate.ipynb
              - 4_library/guarantees/wording.ipynb
              - 4_library/guarantees/planning.ipynb
              - 4_library/guarantees/held_out.ipynb
              - 4_library/guarantees/randomised_certificate.ipynb
              - 4_library/guarantees/score_rules.ipynb
          - section: Feature maps
            contents:
              - 4_library/features/backbones.ipynb
              - 4_library/features/lazy_examples.ipynb
              - 4_library/features/cache.ipynb
              - 4_library/features/model_folders.ipynb
              - 4_library/features/model_loading.ipynb
              - 4_library/features/picture_backbone.ipynb
              - 4_library/features/pooling.ipynb
              - 4_library/features/text_backbone.ipynb
          - section: Text
            contents:
              - 4_library/text/featurisers.ipynb
              - 4_library/text/free_text.ipynb
              - 4_library/text/ngram_counts.ipynb
              - 4_library/text/ngram_weights.ipynb
              - 4_library/text/ngrams.ipynb
          - section: Tables
            contents:
              - 4_library/tables/table_files.ipynb
              - 4_library/tables/file_formats.ipynb
              - 4_library/tables/typed_tables.ipynb
              - 4_library/tables/workbooks.ipynb
              - 4_library/tables/csv_files.ipynb
              - 4_library/tables/headers.ipynb
              - 4_library/tables/sheets.ipynb
              - 4_library/tables/column_names.ipynb
              - 4_library/tables/decimal_marks.ipynb
              - 4_library/tables/sheet_values.ipynb
              - 4_library/tables/cells.ipynb
              - 4_library/tables/value_formats.ipynb
              - 4_library/tables/schema.ipynb
              - 4_library/tables/column_types.ipynb
              - 4_library/tables/identifiers.ipynb
              - 4_library/tables/scaling.ipynb
              - 4_library/tables/encoding.ipynb
              - 4_library/tables/drift.ipynb
              - 4_library/tables/messages.ipynb
              - 4_library/tables/prediction_files.ipynb
              - 4_library/tables/side_tables.ipynb
              - 4_library/tables/text_rule.ipynb
              - 4_library/tables/canonical_rows.ipynb
              - 4_library/tables/csv_columns.ipynb
              - 4_library/tables/records.ipynb
              - 4_library/tables/table_cells.ipynb
              - 4_library/tables/threads.ipynb
          - section: Pictures
            contents:
              - 4_library/pictures/opening.ipynb
              - 4_library/pictures/decoding.ipynb
              - 4_library/pictures/collection.ipynb
              - 4_library/pictures/folders.ipynb
              - 4_library/pictures/lists.ipynb
          - section: Data
            contents:
              - 4_library/data/inputs.ipynb
              - 4_library/data/repeated_items.ipynb
              - 4_library/data/labels.ipynb
              - 4_library/data/paths.ipynb
              - 4_library/data/array_files.ipynb
              - 4_library/data/datasets.ipynb
              - 4_library/data/form.ipynb
              - 4_library/data/adapters.ipynb
              - 4_library/data/preprocessing.ipynb
              - 4_library/data/independence.ipynb
              - 4_library/data/hashing.ipynb
              - 4_library/data/copies.ipynb
              - 4_library/data/groups.ipynb
              - 4_library/data/row_codes.ipynb
              - 4_library/data/dependence.ipynb
              - 4_library/data/known_sets.ipynb
              - 4_library/data/targets.ipynb
              - 4_library/data/edited_texts.ipynb
              - 4_library/data/text_folders.ipynb
              - 4_library/data/texts.ipynb
              - 4_library/data/tokenisers.ipynb
              - 4_library/data/tokens.ipynb
          - section: Networks
            contents:
              - 4_library/network/weights.ipynb
              - 4_library/network/provenance.ipynb
              - 4_library/network/model.ipynb
              - 4_library/network/restoring.ipynb
              - 4_library/network/shaped/weights.ipynb
              - 4_library/network/shaped/net.ipynb
              - 4_library/network/modules/body.ipynb
              - 4_library/network/modules/copying.ipynb
              - 4_library/network/modules/wiring.ipynb
              - 4_library/network/modules/reinitialising.ipynb
              - 4_library/network/modules/constants.ipynb
              - 4_library/network/modules/memory.ipynb
              - 4_library/network/modules/net.ipynb
              - 4_library/network/modules/checks.ipynb
              - 4_library/network/modules/conversion.ipynb
              - 4_library/network/modules/frozen.ipynb
              - 4_library/network/modules/frozen_features.ipynb
              - 4_library/network/modules/token_calls.ipynb
              - 4_library/network/modules/transformers_models.ipynb
          - section: Training
            contents:
              - 4_library/training/trainer.ipynb
              - 4_library/training/fast_loss.ipynb
              - 4_library/training/loss_module.ipynb
              - 4_library/training/calibration.ipynb
              - 4_library/training/surrogate_unit.ipynb
              - 4_library/training/cross_fitting.ipynb
              - 4_library/training/module_prior.ipynb
              - 4_library/training/shaped_fit.ipynb
              - 4_library/training/shaped_trainer.ipynb
              - 4_library/training/aimed_losses.ipynb
              - 4_library/training/number_prior.ipynb
          - section: Compression
            contents:
              - 4_library/compression/certificate.ipynb
              - 4_library/compression/network.ipynb
              - 4_library/compression/ridge.ipynb
          - section: Certification
            contents:
              - 4_library/certification/arguments.ipynb
              - 4_library/certification/measurement.ipynb
              - 4_library/certification/randomised.ipynb
              - 4_library/certification/one_network.ipynb
              - 4_library/certification/with_guarantees.ipynb
              - 4_library/certification/single_draw.ipynb
              - 4_library/certification/counting.ipynb
              - 4_library/certification/leakage.ipynb
              - 4_library/certification/earlier_splits.ipynb
              - 4_library/certification/outputs.ipynb
              - 4_library/certification/randomised_guarantees.ipynb
              - 4_library/certification/sampled_losses.ipynb
              - 4_library/certification/by_compression.ipynb
          - section: Saved runs
            contents:
              - 4_library/saved/codec.ipynb
              - 4_library/saved/facts.ipynb
              - 4_library/saved/training_log.ipynb
              - 4_library/saved/record.ipynb
              - 4_library/saved/contents.ipynb
              - 4_library/saved/opening.ipynb
              - 4_library/saved/checksums.ipynb
              - 4_library/saved/storage.ipynb
              - 4_library/saved/states.ipynb
              - 4_library/saved/held_out_record.ipynb
          - section: Reports
            contents:
              - 4_library/report/summary.ipynb
              - 4_library/report/assumptions.ipynb
              - 4_library/report/advice.ipynb
              - 4_library/report/page.ipynb
              - 4_library/report/charts.ipynb
              - 4_library/report/plots.ipynb
              - 4_library/report/classes.ipynb
              - 4_library/report/explanations.ipynb
              - 4_library/report/guessing.ipynb
              - 4_library/report/view.ipynb
          - section: Export
            contents:
              - 4_library/export/options.ipynb
              - 4_library/export/file.ipynb
              - 4_library/export/classifier.ipynb
              - 4_library/export/inputs.ipynb
              - 4_library/export/categories.ipynb
              - 4_library/export/columns.ipynb
              - 4_library/export/graph.ipynb
              - 4_library/export/check.ipynb
              - 4_library/export/sample.ipynb
              - 4_library/export/outputs.ipynb
              - 4_library/export/free_text.ipynb
              - 4_library/export/kernel.ipynb
              - 4_library/export/ngrams.ipynb
              - 4_library/export/sequences.ipynb
              - 4_library/export/token_inputs.ipynb
          - section: Runs
            contents:
              - 4_library/runs/run.ipynb
              - 4_library/runs/loading.ipynb
              - 4_library/runs/file_checks.ipynb
              - 4_library/runs/data_checks.ipynb
              - 4_library/runs/resizing.ipynb
              - 4_library/runs/verification.ipynb
              - 4_library/runs/certified_model.ipynb
              - 4_library/runs/held_out_checks.ipynb
              - 4_library/runs/tasks.ipynb
          - section: Fitting
            contents:
              - 4_library/fitting/pipeline.ipynb
              - 4_library/fitting/events.ipynb
              - 4_library/fitting/plan.ipynb
              - 4_library/fitting/settings.ipynb
              - 4_library/fitting/input_kinds.ipynb
              - 4_library/fitting/table_input.ipynb
              - 4_library/fitting/picture_input.ipynb
              - 4_library/fitting/asking.ipynb
              - 4_library/fitting/aims.ipynb
              - 4_library/fitting/defaults.ipynb
              - 4_library/fitting/refusals.ipynb
              - 4_library/fitting/size_limits.ipynb
              - 4_library/fitting/unused_options.ipynb
              - 4_library/fitting/tuning.ipynb
              - 4_library/fitting/models.ipynb
              - 4_library/fitting/prior.ipynb
              - 4_library/fitting/posterior.ipynb
              - 4_library/fitting/search.ipynb
              - 4_library/fitting/checkpoints.ipynb
              - 4_library/fitting/certifier.ipynb
              - 4_library/fitting/certifying.ipynb
              - 4_library/fitting/estimator.ipynb
              - 4_library/fitting/any_model.ipynb
              - 4_library/fitting/any_source.ipynb
              - 4_library/fitting/estimator_base.ipynb
              - 4_library/fitting/regression.ipynb
              - 4_library/fitting/regressor.ipynb
              - 4_library/fitting/compression.ipynb
              - 4_library/fitting/methods.ipynb
              - 4_library/fitting/pac_bayes.ipynb
              - 4_library/fitting/text_input.ipynb
              - 4_library/fitting/token_input.ipynb
              - 4_library/fitting/tuned_backbones.ipynb
              - 4_library/fitting/sweep.ipynb
              - 4_library/fitting/sweep_backends.ipynb
              - 4_library/fitting/sweep_digests.ipynb
              - 4_library/fitting/sweep_folder.ipynb
              - 4_library/fitting/sweep_grid.ipynb
              - 4_library/fitting/sweep_picking.ipynb
              - 4_library/fitting/sweep_table.ipynb
              - 4_library/fitting/sweep_workers.ipynb
              - 4_library/fitting/sweep_transport.ipynb
          - section: Experiments
            contents:
              - 4_library/experiments/rows.ipynb
              - 4_library/experiments/fixed_rows.ipynb
              - 4_library/experiments/tables.ipynb
              - 4_library/experiments/plots.ipynb
              - 4_library/experiments/pretrained.ipynb
              - 4_library/experiments/public_tables.ipynb
              - 4_library/experiments/table_comparison.ipynb
              - 4_library/experiments/benchmark.ipynb
              - 4_library/experiments/benchmark_jobs.ipynb
              - 4_library/experiments/table_work.ipynb
              - 4_library/experiments/sweep_work.ipynb
              - 4_library/experiments/baselines.ipynb
              - 4_library/experiments/peers.ipynb
              - 4_library/experiments/backbone_rows.ipynb
              - 4_library/experiments/embedding_work.ipynb
              - 4_library/experiments/text_comparison.ipynb
              - 4_library/experiments/mapped_work.ipynb
          - section: The command
            contents:
              - 4_library/cli/flags.ipynb
              - 4_library/cli/commands.ipynb
              - 4_library/cli/reading.ipynb
              - 4_library/cli/table_summary.ipynb
              - 4_library/cli/output.ipynb
              - 4_library/cli/certify_command.ipynb
              - 4_library/cli/guarantee_flags.ipynb
              - 4_library/cli/option_flags.ipynb
              - 4_library/cli/row_columns.ipynb
              - 4_library/cli/train_command.ipynb
              - 4_library/cli/sweep_command.ipynb
          - section: Released names
            contents:
              - 4_library/released/paths.ipynb
              - 4_library/released/certificates.ipynb
              - 4_library/released/fitting.ipynb
              - 4_library/released/records.ipynb
              - 4_library/released/preprocessing.ipynb
              - 4_library/released/table_readers.ipynb
              - 4_library/released/trainer.ipynb
              - 4_library/released/split.ipynb
