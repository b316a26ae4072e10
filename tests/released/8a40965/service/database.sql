SELECT pg_catalog.set_config('search_path', '', false);
CREATE TABLE public.alembic_version (
    version_num character varying(32) NOT NULL
);
CREATE TABLE public.answers (
    key bytea NOT NULL,
    job_id text NOT NULL,
    result bytea NOT NULL
);
CREATE TABLE public.batches (
    id text NOT NULL,
    job_id text,
    upload_id text NOT NULL,
    request json NOT NULL,
    options json NOT NULL,
    created_at double precision NOT NULL,
    held_until double precision,
    outcome json,
    keep_seconds double precision,
    output_deleted boolean NOT NULL,
    errors_deleted boolean NOT NULL
);
CREATE TABLE public.events (
    id bigint NOT NULL,
    job_id text NOT NULL,
    status text NOT NULL,
    at double precision NOT NULL
);
CREATE SEQUENCE public.events_id_seq
    START WITH 1
    INCREMENT BY 1
    NO MINVALUE
    NO MAXVALUE
    CACHE 1;
ALTER SEQUENCE public.events_id_seq OWNED BY public.events.id;
CREATE TABLE public.formations (
    name text NOT NULL,
    epoch integer NOT NULL,
    lineup json NOT NULL
);
CREATE TABLE public.job_models (
    id bigint NOT NULL,
    job_id text NOT NULL,
    model text NOT NULL,
    commit text,
    fingerprint text,
    "precision" text
);
CREATE SEQUENCE public.job_models_id_seq
    START WITH 1
    INCREMENT BY 1
    NO MINVALUE
    NO MAXVALUE
    CACHE 1;
ALTER SEQUENCE public.job_models_id_seq OWNED BY public.job_models.id;
CREATE TABLE public.jobs (
    id text NOT NULL,
    name json NOT NULL,
    key text,
    identity text NOT NULL,
    options json NOT NULL,
    seed bigint NOT NULL,
    queue text NOT NULL,
    priority integer NOT NULL,
    status text NOT NULL,
    error json,
    total bigint NOT NULL,
    succeeded bigint NOT NULL,
    failed bigint NOT NULL,
    truncated bigint NOT NULL,
    reused bigint NOT NULL,
    prompt_tokens bigint NOT NULL,
    cached_tokens bigint NOT NULL,
    completion_tokens bigint NOT NULL,
    created_at double precision NOT NULL,
    ended_at double precision,
    expires_at double precision,
    schedule_id bigint,
    CONSTRAINT ended_when_not_active CHECK (((ended_at IS NULL) = (status = ANY (ARRAY['queued'::text, 'initialized'::text, 'model_loaded'::text])))),
    CONSTRAINT failure_has_a_cause CHECK (((status <> 'failed'::text) OR (error IS NOT NULL))),
    CONSTRAINT known_status CHECK ((status = ANY (ARRAY['queued'::text, 'initialized'::text, 'model_loaded'::text, 'finished'::text, 'failed'::text, 'cancelled'::text]))),
    CONSTRAINT no_row_counted_twice CHECK (((succeeded + failed) <= total))
);
CREATE TABLE public.outputs (
    job_id text NOT NULL,
    location json NOT NULL,
    state text NOT NULL,
    error json,
    owner text,
    tries integer NOT NULL,
    not_before double precision NOT NULL,
    CONSTRAINT known_output_state CHECK ((state = ANY (ARRAY['due'::text, 'written'::text, 'failed'::text])))
);
CREATE TABLE public.parts (
    id bigint NOT NULL,
    shard_id bigint NOT NULL,
    key text NOT NULL,
    sha256 text NOT NULL,
    bytes bigint NOT NULL,
    row_numbers json NOT NULL,
    succeeded bigint NOT NULL,
    failed bigint NOT NULL,
    truncated bigint NOT NULL,
    reused bigint NOT NULL,
    prompt_tokens bigint NOT NULL,
    cached_tokens bigint NOT NULL,
    completion_tokens bigint NOT NULL,
    causes json
);
CREATE SEQUENCE public.parts_id_seq
    START WITH 1
    INCREMENT BY 1
    NO MINVALUE
    NO MAXVALUE
    CACHE 1;
ALTER SEQUENCE public.parts_id_seq OWNED BY public.parts.id;
CREATE TABLE public.schedules (
    id bigint NOT NULL,
    name text NOT NULL,
    input json NOT NULL,
    output json,
    cron text NOT NULL,
    tz text NOT NULL,
    options json NOT NULL,
    next_at double precision
);
CREATE SEQUENCE public.schedules_id_seq
    START WITH 1
    INCREMENT BY 1
    NO MINVALUE
    NO MAXVALUE
    CACHE 1;
ALTER SEQUENCE public.schedules_id_seq OWNED BY public.schedules.id;
CREATE TABLE public.shards (
    id bigint NOT NULL,
    job_id text NOT NULL,
    job_model_id bigint,
    "window" integer NOT NULL,
    key text NOT NULL,
    sha256 text NOT NULL,
    rows integer NOT NULL,
    saved integer NOT NULL,
    open boolean NOT NULL,
    attempt integer NOT NULL,
    failures integer NOT NULL,
    owner text,
    lease_until double precision,
    error json,
    CONSTRAINT lease_has_an_owner CHECK (((owner IS NULL) = (lease_until IS NULL))),
    CONSTRAINT no_row_saved_twice CHECK ((saved <= rows))
);
CREATE SEQUENCE public.shards_id_seq
    START WITH 1
    INCREMENT BY 1
    NO MINVALUE
    NO MAXVALUE
    CACHE 1;
ALTER SEQUENCE public.shards_id_seq OWNED BY public.shards.id;
CREATE TABLE public.ticks (
    id bigint NOT NULL,
    schedule_id bigint NOT NULL,
    due_at double precision NOT NULL,
    fired_at double precision NOT NULL,
    missed integer NOT NULL,
    outcome text NOT NULL,
    detail json,
    jobs json,
    owner text,
    CONSTRAINT known_outcome CHECK ((outcome = ANY (ARRAY['starting'::text, 'submitted'::text, 'skipped'::text, 'no_input'::text, 'failed'::text])))
);
CREATE SEQUENCE public.ticks_id_seq
    START WITH 1
    INCREMENT BY 1
    NO MINVALUE
    NO MAXVALUE
    CACHE 1;
ALTER SEQUENCE public.ticks_id_seq OWNED BY public.ticks.id;
CREATE TABLE public.totals (
    name text NOT NULL,
    count bigint NOT NULL
);
CREATE TABLE public.unfiled (
    job_id text NOT NULL,
    touched_at double precision NOT NULL
);
CREATE TABLE public.uploads (
    id text NOT NULL,
    name json NOT NULL,
    purpose text NOT NULL,
    bytes bigint NOT NULL,
    created_at double precision NOT NULL,
    expires_at double precision
);
CREATE TABLE public.workers (
    id text NOT NULL,
    state json NOT NULL,
    heartbeat_at double precision NOT NULL,
    alive_until double precision NOT NULL
);
ALTER TABLE ONLY public.events ALTER COLUMN id SET DEFAULT nextval('public.events_id_seq'::regclass);
ALTER TABLE ONLY public.job_models ALTER COLUMN id SET DEFAULT nextval('public.job_models_id_seq'::regclass);
ALTER TABLE ONLY public.parts ALTER COLUMN id SET DEFAULT nextval('public.parts_id_seq'::regclass);
ALTER TABLE ONLY public.schedules ALTER COLUMN id SET DEFAULT nextval('public.schedules_id_seq'::regclass);
ALTER TABLE ONLY public.shards ALTER COLUMN id SET DEFAULT nextval('public.shards_id_seq'::regclass);
ALTER TABLE ONLY public.ticks ALTER COLUMN id SET DEFAULT nextval('public.ticks_id_seq'::regclass);
INSERT INTO public.alembic_version VALUES ('0001');
INSERT INTO public.answers VALUES ('\x008c8bf5681e233f896b910f3d8fcb68f50ac3c972090273b3545f923e0d120c', 'job_a03482defe2bddb7', '\x7b226964223a20342c202263686f69636573223a205b7b2274657874223a20222050617269732e205061726973206973222c202266696e6973685f726561736f6e223a20226c656e677468222c2022746f6b656e5f696473223a205b373034322c2033302c20373034322c203331345d2c2022746f6b656e73223a205b7b227069656365223a2022205061726973222c20226f6666736574223a2032342c20226c6f6770726f62223a202d302e373536343730383539303530373530372c2022746f70223a205b5b22205061726973222c202d302e373536343730383539303530373530375d5d7d2c207b227069656365223a20222e222c20226f6666736574223a2033302c20226c6f6770726f62223a202d302e3631383331333139333332313232382c2022746f70223a205b5b222e222c202d302e3631383331333139333332313232385d5d7d2c207b227069656365223a2022205061726973222c20226f6666736574223a2033312c20226c6f6770726f62223a202d302e393339333639393136393135383933362c2022746f70223a205b5b22205061726973222c202d302e393339333639393136393135383933365d5d7d2c207b227069656365223a2022206973222c20226f6666736574223a2033372c20226c6f6770726f62223a202d302e31313537333432343933353334303838312c2022746f70223a205b5b22206973222c202d302e31313537333432343933353334303838315d5d7d5d7d5d2c202270726f6d70745f746f6b656e73223a20352c20226361636865645f746f6b656e73223a20302c2022636f6d706c6574696f6e5f746f6b656e73223a20342c202262617463685f74696d65223a20312e343131332c202262617463685f73697a65223a20337d');
INSERT INTO public.answers VALUES ('\x041cddb8dd5013d40d17851484625ead5dc53a6f6593f46e5e766ef69dfe83a8', 'job_a03482defe2bddb7', '\x7b226964223a20312c202263686f69636573223a205b7b2274657874223a202220796573222c202266696e6973685f726561736f6e223a202273746f70222c2022746f6b656e5f696473223a205b393830355d7d5d2c202270726f6d70745f746f6b656e73223a20362c20226361636865645f746f6b656e73223a20302c2022636f6d706c6574696f6e5f746f6b656e73223a20312c202262617463685f74696d65223a20312e3238372c202262617463685f73697a65223a20347d');
INSERT INTO public.answers VALUES ('\x44f4f3dd1514b63c5985413f5fa51f9e8c069215b3491078f2b5e6182f2d0e4c', 'job_a03482defe2bddb7', '\x7b226964223a20332c202263686f69636573223a205b7b2274657874223a20222c20617320796f752077657265222c202266696e6973685f726561736f6e223a20226c656e677468222c2022746f6b656e5f696473223a205b32382c203334372c203334362c203539325d7d5d2c202270726f6d70745f746f6b656e73223a20342c20226361636865645f746f6b656e73223a20302c2022636f6d706c6574696f6e5f746f6b656e73223a20342c202262617463685f74696d65223a20312e343131342c202262617463685f73697a65223a20337d');
INSERT INTO public.answers VALUES ('\x8b9df42a80a8361453b9732b7a0565580e02ab613493443306f052a1ccdcfc84', 'job_a03482defe2bddb7', '\x7b226964223a20322c202263686f69636573223a205b7b2274657874223a202249276d20736f72727920666f72222c202266696e6973685f726561736f6e223a20226c656e677468222c2022746f6b656e5f696473223a205b35372c20353234382c2032323635372c203332375d7d5d2c202270726f6d70745f746f6b656e73223a2033342c20226361636865645f746f6b656e73223a20302c2022636f6d706c6574696f6e5f746f6b656e73223a20342c202262617463685f74696d65223a20312e343131312c202262617463685f73697a65223a20337d');
INSERT INTO public.batches VALUES ('job_5acade1f07dd8351', 'job_5acade1f07dd8351', 'file-01a2bf14a35c0f7a0673b523b7800', '{"endpoint": "/v1/completions", "completion_window": "24h", "metadata": {"team": "support"}}', '{}', 1798502130.94087, NULL, NULL, NULL, false, false);
INSERT INTO public.batches VALUES ('job_f2d70cedf64e2f73', NULL, 'file-01a2bf14f03c34a7fe969008ec8c0', '{"endpoint": "/v1/completions", "completion_window": "24h", "metadata": null}', '{}', 1798502150.4862, 1798502154.494877, NULL, NULL, false, false);
INSERT INTO public.events VALUES (1, 'job_a03482defe2bddb7', 'queued', 1798502120.016064);
INSERT INTO public.events VALUES (2, 'job_a03482defe2bddb7', 'initialized', 1798502124.184517);
INSERT INTO public.events VALUES (3, 'job_a03482defe2bddb7', 'model_loaded', 1798502128.871163);
INSERT INTO public.events VALUES (4, 'job_a03482defe2bddb7', 'finished', 1798502130.338606);
INSERT INTO public.events VALUES (5, 'job_5acade1f07dd8351', 'queued', 1798502130.995568);
INSERT INTO public.events VALUES (6, 'job_5acade1f07dd8351', 'initialized', 1798502131.336887);
INSERT INTO public.events VALUES (7, 'job_5acade1f07dd8351', 'model_loaded', 1798502131.351714);
INSERT INTO public.events VALUES (8, 'job_5acade1f07dd8351', 'finished', 1798502131.516302);
INSERT INTO public.events VALUES (13, 'job_a20a8d868a4f8880', 'queued', 1798502138.071917);
INSERT INTO public.events VALUES (14, 'job_a20a8d868a4f8880', 'initialized', 1798502143.064582);
INSERT INTO public.events VALUES (15, 'job_a20a8d868a4f8880', 'model_loaded', 1798502147.083274);
INSERT INTO public.job_models VALUES (1, 'job_a03482defe2bddb7', 'HuggingFaceTB/SmolLM2-135M-Instruct', '12fd25f77366fa6b3b4b768ec3050bf629380bac', '6f006c0408935d2fdb3fe4e704da6c9cd8e6db5a673017393b683314a7dfe33e', 'float32');
INSERT INTO public.job_models VALUES (2, 'job_5acade1f07dd8351', 'HuggingFaceTB/SmolLM2-135M-Instruct', '12fd25f77366fa6b3b4b768ec3050bf629380bac', '6f006c0408935d2fdb3fe4e704da6c9cd8e6db5a673017393b683314a7dfe33e', 'float32');
INSERT INTO public.job_models VALUES (4, 'job_a20a8d868a4f8880', 'HuggingFaceTB/SmolLM2-135M-Instruct', '12fd25f77366fa6b3b4b768ec3050bf629380bac', '6f006c0408935d2fdb3fe4e704da6c9cd8e6db5a673017393b683314a7dfe33e', 'float32');
INSERT INTO public.jobs VALUES ('job_a03482defe2bddb7', '"finished.jsonl"', '4281d8b57cf3adf2ada161a725812ee94f2f91e1b7699000f76cfa7bd7bcc35a', 'd9797703a24db2e5fc391c656ed18ef67fe21389549a7fcc7b0fad04f970227a', '{"model": "HuggingFaceTB/SmolLM2-135M-Instruct", "seed": 1, "reuse": true}', 1, 'default', 0, 'finished', NULL, 5, 4, 1, 3, 0, 49, 0, 13, 1798502120.008256, 1798502130.337886, NULL, NULL);
INSERT INTO public.jobs VALUES ('job_5acade1f07dd8351', '"2.jsonl"', NULL, 'e84df54a8280649b2a5be6614828cb9490b890be9448c35abb41cf46e2aadb3c', '{}', 423748639464617307, 'default', 0, 'finished', NULL, 3, 3, 0, 3, 0, 12, 0, 9, 1798502130.993106, 1798502131.515497, NULL, NULL);
INSERT INTO public.jobs VALUES ('job_a20a8d868a4f8880', '"half-done.jsonl"', NULL, '29c0481f2ae8aebd250a0c09e796fc17d5c0ae47474c89650ca2fba67dda7d94', '{"model": "HuggingFaceTB/SmolLM2-135M-Instruct", "seed": 1}', 1, 'default', 0, 'model_loaded', NULL, 12, 6, 0, 6, 0, 36, 0, 12, 1798502138.069132, NULL, NULL, NULL);
INSERT INTO public.outputs VALUES ('job_a20a8d868a4f8880', '"s3://tests/released-data/half-done.jsonl"', 'due', NULL, NULL, 0, 0);
INSERT INTO public.parts VALUES (1, 1, 'jobs/job_a03482defe2bddb7/parts/6ae98208c7c5c25480fe', '913d97a8bca319a73e6266d4a766652c1a28d80f719e74f6d59a9d7e0d69baec', 132, '[4]', 0, 1, 0, 0, 0, 0, 0, '{"the line is not valid JSON: Expecting value at column \u2026.": [1, "line 5: the line is not valid JSON: Expecting value at column 1."]}');
INSERT INTO public.parts VALUES (2, 2, 'jobs/job_a03482defe2bddb7/parts/07ee6e1b3331e4b59ebb', '9ae416663372578dfb0fb8aa565fe7f5ce18dc50494e711ab34aaaebcef55cb9', 2225, '[3, 1, 0, 2]', 4, 0, 3, 0, 49, 0, 13, NULL);
INSERT INTO public.parts VALUES (3, 3, 'jobs/job_5acade1f07dd8351/parts/8e31e4a4c587c216a5f6', '5fda1240adb4a5a0a037aef4457c44078fe27a04208e63bee93f628cbda66305', 1494, '[0, 1, 2]', 3, 0, 3, 0, 12, 0, 9, NULL);
INSERT INTO public.parts VALUES (8, 6, 'jobs/job_a20a8d868a4f8880/parts/fca2b7272a52ec9470aa', '41be6e780066ac210a0da95b3a881c6f7e299d89b2d7be4db5952a8370454d36', 1856, '[0, 1, 2, 3]', 4, 0, 4, 0, 24, 0, 8, NULL);
INSERT INTO public.parts VALUES (9, 7, 'jobs/job_a20a8d868a4f8880/parts/d00ac2b6cbafd0bf9988', '5198c3680c28a4098e58625a3e8fd81bde148f1669ec1bfae4a0e9feb4a83691', 924, '[4, 5]', 2, 0, 2, 0, 12, 0, 4, NULL);
INSERT INTO public.schedules VALUES (1, 'nightly', '"s3://tests/released-data/in/*.jsonl"', '"s3://tests/released-data/out/{date}/{name}.jsonl"', '0 2 * * *', 'Europe/Berlin', '{"model": "HuggingFaceTB/SmolLM2-135M-Instruct", "max_failed": 0.05}', NULL);
INSERT INTO public.shards VALUES (1, 'job_a03482defe2bddb7', NULL, 0, 'jobs/job_a03482defe2bddb7/shards/0-1', '895abf279bae00c0c0467f8c00cf658050f22abf1c6e7c19da92026de4a29168', 1, 1, false, 0, 0, NULL, NULL, NULL);
INSERT INTO public.shards VALUES (2, 'job_a03482defe2bddb7', 1, 0, 'jobs/job_a03482defe2bddb7/shards/0-0', '82387608021bc8a66cf273e74828074fc0ad7bdff0515aa43a2b27d7f3b0495f', 4, 4, false, 1, 0, 'worker-host-3348-097a', 1798502133.46145, NULL);
INSERT INTO public.shards VALUES (3, 'job_5acade1f07dd8351', 2, 0, 'jobs/job_5acade1f07dd8351/shards/0-0', '8de5b9b2e3606984f59480e5f6ce9f91ab6f7e50c21a8b5e71648fa720929295', 3, 3, false, 1, 0, 'worker-host-3348-097a', 1798502135.491131, NULL);
INSERT INTO public.shards VALUES (6, 'job_a20a8d868a4f8880', 4, 0, 'jobs/job_a20a8d868a4f8880/shards/0-0', '18cc0dcaf0e287adb798658763701eb297bbdf4a6e443d81464c6bb7afc212b9', 6, 4, true, 1, 0, 'worker-host-3407-aa6a', 1798502152.166195, NULL);
INSERT INTO public.shards VALUES (7, 'job_a20a8d868a4f8880', 4, 0, 'jobs/job_a20a8d868a4f8880/shards/0-1', '830b476c6b1a41c12a31be96b3022b0a9e8ec1fd6656398805df99b307414f43', 6, 2, true, 1, 0, 'worker-host-3407-aa6a', 1798502152.166127, NULL);
INSERT INTO public.ticks VALUES (1, 1, 1798502116.749265, 1798502116.749265, 0, 'no_input', '"there is no file in s3://tests/released-data/in/*.jsonl"', '[]', NULL);
INSERT INTO public.totals VALUES ('failed', 0);
INSERT INTO public.totals VALUES ('reused', 0);
INSERT INTO public.totals VALUES ('retries', 0);
INSERT INTO public.totals VALUES ('cached_tokens', 0);
INSERT INTO public.totals VALUES ('completion_tokens', 252);
INSERT INTO public.totals VALUES ('prompt_tokens', 74);
INSERT INTO public.totals VALUES ('succeeded', 12);
INSERT INTO public.totals VALUES ('truncated', 12);
INSERT INTO public.unfiled VALUES ('job_fbd23afa011d32ee', 1798502135.668158);
INSERT INTO public.unfiled VALUES ('job_f2d70cedf64e2f73', 1798502150.51531);
INSERT INTO public.uploads VALUES ('file-01a2bf14a35c0f7a0673b523b7800', '"2.jsonl"', 'batch', 552, 1798502130.524825, NULL);
INSERT INTO public.uploads VALUES ('file-01a2bf14f03c34a7fe969008ec8c0', '"5.jsonl"', 'batch', 552, 1798502150.204937, NULL);
INSERT INTO public.workers VALUES ('worker-host-3407-aa6a', '{"group": "worker-host-3407-aa6a", "role": "leader", "models": ["HuggingFaceTB/SmolLM2-135M-Instruct"], "priority": 0, "queues": ["default"], "only": null, "activity": "running", "problem": null, "model": "HuggingFaceTB/SmolLM2-135M-Instruct", "precision": "float32", "layers": [[0, 30]], "jobs": ["job_a20a8d868a4f8880"], "refusals": {}, "machine": ["worker-host", "afbc0ef9-de9e-43a1-bfb3-81ef10eb8870\n", 4026531836], "pid": 3407, "tokens_per_second": 15.9}', 1798502148.170482, 1798502152.170495);
SELECT pg_catalog.setval('public.events_id_seq', 15, true);
SELECT pg_catalog.setval('public.job_models_id_seq', 4, true);
SELECT pg_catalog.setval('public.parts_id_seq', 9, true);
SELECT pg_catalog.setval('public.schedules_id_seq', 1, true);
SELECT pg_catalog.setval('public.shards_id_seq', 7, true);
SELECT pg_catalog.setval('public.ticks_id_seq', 1, true);
ALTER TABLE ONLY public.alembic_version
    ADD CONSTRAINT alembic_version_pkc PRIMARY KEY (version_num);
ALTER TABLE ONLY public.answers
    ADD CONSTRAINT answers_pkey PRIMARY KEY (key);
ALTER TABLE ONLY public.batches
    ADD CONSTRAINT batches_pkey PRIMARY KEY (id);
ALTER TABLE ONLY public.events
    ADD CONSTRAINT events_pkey PRIMARY KEY (id);
ALTER TABLE ONLY public.formations
    ADD CONSTRAINT formations_pkey PRIMARY KEY (name);
ALTER TABLE ONLY public.job_models
    ADD CONSTRAINT job_models_pkey PRIMARY KEY (id);
ALTER TABLE ONLY public.jobs
    ADD CONSTRAINT jobs_key_key UNIQUE (key);
ALTER TABLE ONLY public.jobs
    ADD CONSTRAINT jobs_pkey PRIMARY KEY (id);
ALTER TABLE ONLY public.outputs
    ADD CONSTRAINT outputs_pkey PRIMARY KEY (job_id);
ALTER TABLE ONLY public.parts
    ADD CONSTRAINT parts_key_key UNIQUE (key);
ALTER TABLE ONLY public.parts
    ADD CONSTRAINT parts_pkey PRIMARY KEY (id);
ALTER TABLE ONLY public.schedules
    ADD CONSTRAINT schedules_name_key UNIQUE (name);
ALTER TABLE ONLY public.schedules
    ADD CONSTRAINT schedules_pkey PRIMARY KEY (id);
ALTER TABLE ONLY public.shards
    ADD CONSTRAINT shards_pkey PRIMARY KEY (id);
ALTER TABLE ONLY public.ticks
    ADD CONSTRAINT ticks_pkey PRIMARY KEY (id);
ALTER TABLE ONLY public.totals
    ADD CONSTRAINT totals_pkey PRIMARY KEY (name);
ALTER TABLE ONLY public.unfiled
    ADD CONSTRAINT unfiled_pkey PRIMARY KEY (job_id);
ALTER TABLE ONLY public.uploads
    ADD CONSTRAINT uploads_pkey PRIMARY KEY (id);
ALTER TABLE ONLY public.workers
    ADD CONSTRAINT workers_pkey PRIMARY KEY (id);
CREATE INDEX ix_answers_job_id ON public.answers USING btree (job_id);
CREATE INDEX ix_batches_created_at ON public.batches USING btree (created_at);
CREATE INDEX ix_batches_held_until ON public.batches USING btree (held_until);
CREATE INDEX ix_batches_job_id ON public.batches USING btree (job_id);
CREATE INDEX ix_events_job_id ON public.events USING btree (job_id);
CREATE INDEX ix_job_models_job_id ON public.job_models USING btree (job_id);
CREATE INDEX ix_jobs_created_at ON public.jobs USING btree (created_at);
CREATE INDEX ix_jobs_expires_at ON public.jobs USING btree (expires_at);
CREATE INDEX ix_jobs_identity ON public.jobs USING btree (identity);
CREATE INDEX ix_jobs_schedule_id ON public.jobs USING btree (schedule_id);
CREATE INDEX ix_jobs_status ON public.jobs USING btree (status);
CREATE INDEX ix_outputs_state ON public.outputs USING btree (state);
CREATE INDEX ix_parts_shard_id ON public.parts USING btree (shard_id);
CREATE INDEX ix_shards_claim ON public.shards USING btree (job_model_id, open, id);
CREATE INDEX ix_shards_job_id ON public.shards USING btree (job_id);
CREATE INDEX ix_ticks_outcome ON public.ticks USING btree (outcome);
CREATE INDEX ix_ticks_schedule_id ON public.ticks USING btree (schedule_id);
CREATE INDEX ix_uploads_expires_at ON public.uploads USING btree (expires_at);
ALTER TABLE ONLY public.answers
    ADD CONSTRAINT answers_job_id_fkey FOREIGN KEY (job_id) REFERENCES public.jobs(id) ON DELETE CASCADE;
ALTER TABLE ONLY public.batches
    ADD CONSTRAINT batches_job_id_fkey FOREIGN KEY (job_id) REFERENCES public.jobs(id) ON DELETE CASCADE;
ALTER TABLE ONLY public.events
    ADD CONSTRAINT events_job_id_fkey FOREIGN KEY (job_id) REFERENCES public.jobs(id) ON DELETE CASCADE;
ALTER TABLE ONLY public.job_models
    ADD CONSTRAINT job_models_job_id_fkey FOREIGN KEY (job_id) REFERENCES public.jobs(id) ON DELETE CASCADE;
ALTER TABLE ONLY public.jobs
    ADD CONSTRAINT jobs_schedule_id_fkey FOREIGN KEY (schedule_id) REFERENCES public.schedules(id) ON DELETE SET NULL;
ALTER TABLE ONLY public.outputs
    ADD CONSTRAINT outputs_job_id_fkey FOREIGN KEY (job_id) REFERENCES public.jobs(id) ON DELETE CASCADE;
ALTER TABLE ONLY public.parts
    ADD CONSTRAINT parts_shard_id_fkey FOREIGN KEY (shard_id) REFERENCES public.shards(id) ON DELETE CASCADE;
ALTER TABLE ONLY public.shards
    ADD CONSTRAINT shards_job_id_fkey FOREIGN KEY (job_id) REFERENCES public.jobs(id) ON DELETE CASCADE;
ALTER TABLE ONLY public.shards
    ADD CONSTRAINT shards_job_model_id_fkey FOREIGN KEY (job_model_id) REFERENCES public.job_models(id) ON DELETE CASCADE;
ALTER TABLE ONLY public.ticks
    ADD CONSTRAINT ticks_schedule_id_fkey FOREIGN KEY (schedule_id) REFERENCES public.schedules(id) ON DELETE CASCADE;
