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
          - 2_beyond/08_learnt_priors.ipynb
          - 2_beyond/08a_presets.ipynb
          - 2_beyond/08b_one_network.ipynb
          - 2_beyond/08c_tables.ipynb
          - 2_beyond/08d_shaped.ipynb
          - 2_beyond/08e_inequalities.ipynb
          - 2_beyond/08f_channels.ipynb
          - 2_beyond/09_records.ipynb
          - 2_beyond/10_fast_path.ipynb
          - 2_beyond/11_speed.ipynb
      - section: Guides
        contents:
          - 3_guides/01_table.ipynb
          - 3_guides/02_embeddings.ipynb
          - 3_guides/02a_pictures.ipynb
          - 3_guides/03_own_loop.ipynb
          - 3_guides/03a_own_network.ipynb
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
          - 4_library/base/*.ipynb
          - 4_library/bounds/*.ipynb
          - 4_library/features/*.ipynb
          - 4_library/tables/*.ipynb
          - 4_library/pictures/*.ipynb
          - 4_library/data/*.ipynb
          - 4_library/network/*.ipynb
          - 4_library/network/shaped/*.ipynb
          - 4_library/network/modules/*.ipynb
          - 4_library/training/*.ipynb
          - 4_library/certification/*.ipynb
          - 4_library/saved/*.ipynb
          - 4_library/report/*.ipynb
          - 4_library/export/*.ipynb
          - 4_library/runs/*.ipynb
          - 4_library/fitting/*.ipynb
          - 4_library/experiments/*.ipynb
          - 4_library/cli/*.ipynb
          - 4_library/released/*.ipynb
