BEGIN TRANSACTION;
CREATE TABLE alembic_version (
	version_num VARCHAR(32) NOT NULL,
	CONSTRAINT alembic_version_pkc PRIMARY KEY (version_num)
);
INSERT INTO "alembic_version" VALUES('0003');
CREATE TABLE application_versions (
    version_id TEXT NOT NULL PRIMARY KEY,
    version_name TEXT NOT NULL UNIQUE,
    version_timestamp INTEGER NOT NULL DEFAULT (strftime('%s','now') * 1000),
    created_at INTEGER NOT NULL DEFAULT (strftime('%s','now') * 1000)
, "application_name" TEXT DEFAULT NULL);
INSERT INTO "application_versions" VALUES('3e930f81-b8aa-428f-839c-8fa85312ea17','1',1798525687000,1798525687000,'opblame');
CREATE TABLE blobs (
	"key" TEXT NOT NULL,
	project TEXT,
	sha256 TEXT,
	size BIGINT NOT NULL,
	used_at DATETIME NOT NULL,
	CONSTRAINT pk_blobs PRIMARY KEY ("key"),
	CONSTRAINT fk_blobs_project FOREIGN KEY(project) REFERENCES projects (name)
);
INSERT INTO "blobs" VALUES('86/45f3c1292315ac2355fc151e2c7aed','default','2f0fcf45bfbd41f523a024bd2f7733550c28087d3c987e124e8ba6627fda06a3',214,'2026-12-29 06:28:46.459488');
INSERT INTO "blobs" VALUES('48/67795d6de354f4651914c46ecf8f52','default','0eb243289e0d625922f44ec760bdf11593ae33bb3bb6cc1dac1a2ed13169d40d',4789,'2026-12-29 06:28:17.652210');
INSERT INTO "blobs" VALUES('e4/bd8d7011597e59d5da6cdd5b5f2c43','default','2be9e52dd094de8808497bcf510c5952e1b79693c87783878c316cb4628573fc',329,'2026-12-29 06:28:18.144794');
INSERT INTO "blobs" VALUES('81/528f7fd35d586e16e6f3804fad8631','default','2fc897fd5c08c9bf66b4ebce8110241de04ef154acc39cfa687d70dc054e54af',5476,'2026-12-29 06:28:45.015755');
CREATE TABLE check_runs (
	check_id TEXT NOT NULL,
	run_id TEXT NOT NULL,
	CONSTRAINT pk_check_runs PRIMARY KEY (check_id, run_id),
	CONSTRAINT fk_check_runs_check_id FOREIGN KEY(check_id) REFERENCES checks (id) ON DELETE CASCADE,
	CONSTRAINT fk_check_runs_run_id FOREIGN KEY(run_id) REFERENCES runs (id)
);
CREATE TABLE checks (
	integration_id TEXT NOT NULL,
	pipeline_id BIGINT NOT NULL,
	attempt BIGINT NOT NULL,
	slot TEXT NOT NULL,
	pipeline JSON NOT NULL,
	site TEXT NOT NULL,
	expects_model BOOLEAN NOT NULL,
	status TEXT NOT NULL,
	message TEXT NOT NULL,
	posted TEXT,
	problems JSON NOT NULL,
	notes JSON NOT NULL,
	id TEXT NOT NULL,
	created_at DATETIME NOT NULL,
	due_at DATETIME,
	lease TEXT,
	tries INTEGER NOT NULL,
	CONSTRAINT pk_checks PRIMARY KEY (id),
	CONSTRAINT fk_checks_integration_id FOREIGN KEY(integration_id) REFERENCES integrations (id) ON DELETE CASCADE,
	CONSTRAINT uq_checks_integration_id_pipeline_id_attempt UNIQUE (integration_id, pipeline_id, attempt)
);
CREATE TABLE day_tallies (
	branch TEXT NOT NULL,
	stage TEXT NOT NULL,
	outcome TEXT NOT NULL,
	day DATE NOT NULL,
	op TEXT NOT NULL,
	target TEXT NOT NULL,
	precision TEXT NOT NULL,
	project TEXT NOT NULL,
	runs INTEGER NOT NULL,
	findings INTEGER NOT NULL,
	CONSTRAINT pk_day_tallies PRIMARY KEY (branch, stage, outcome, day, op, target, precision, project)
)
 WITHOUT ROWID

;
INSERT INTO "day_tallies" VALUES('','','error','2026-12-29','Sin','planted','fp32','default',1,2);
INSERT INTO "day_tallies" VALUES('','execute','error','2026-12-29','Sin','planted','fp32','default',1,2);
INSERT INTO "day_tallies" VALUES('main','','error','2026-12-29','Sin','planted','fp32','default',1,2);
INSERT INTO "day_tallies" VALUES('main','execute','error','2026-12-29','Sin','planted','fp32','default',1,2);
CREATE TABLE dbos_migrations (version INTEGER NOT NULL PRIMARY KEY);
INSERT INTO "dbos_migrations" VALUES(142);
CREATE TABLE deliveries (
	endpoint_id TEXT NOT NULL,
	run_id TEXT,
	status TEXT NOT NULL,
	attempts JSON NOT NULL,
	id TEXT NOT NULL,
	created_at DATETIME NOT NULL,
	due_at DATETIME,
	lease TEXT,
	tries INTEGER NOT NULL,
	CONSTRAINT pk_deliveries PRIMARY KEY (id),
	CONSTRAINT fk_deliveries_endpoint_id FOREIGN KEY(endpoint_id) REFERENCES endpoints (id) ON DELETE CASCADE,
	CONSTRAINT fk_deliveries_run_id FOREIGN KEY(run_id) REFERENCES runs (id)
);
INSERT INTO "deliveries" VALUES('c7bb493da13083e9','45a26c79f31cedf9','delivered','[{"at": "2026-12-29T06:28:18.632328Z", "seconds": 0.696, "response": 204, "error": null}]','msg_be5e98d12e2964eac3f985e2','2026-12-29 06:28:17.787126',NULL,NULL,0);
INSERT INTO "deliveries" VALUES('c7bb493da13083e9','53ab8062b14b0724','delivered','[{"at": "2026-12-29T06:28:23.745241Z", "seconds": 0.039, "response": 204, "error": null}]','msg_57bfd962a0fc553f5c552fe2','2026-12-29 06:28:23.578478',NULL,NULL,0);
CREATE TABLE "durable_object_state" (
    "application_name" TEXT NOT NULL,
    "object_name" TEXT NOT NULL,
    "object_id" TEXT NOT NULL,
    "key" TEXT NOT NULL,
    "value" TEXT NOT NULL,
    "serialization" TEXT,
    "updated_at" INTEGER NOT NULL DEFAULT (strftime('%s','now') * 1000),
    PRIMARY KEY ("application_name", "object_name", "object_id", "key")
);
CREATE TABLE endpoints (
	id TEXT NOT NULL,
	project TEXT NOT NULL,
	url TEXT NOT NULL,
	secret TEXT NOT NULL,
	site TEXT NOT NULL,
	enabled BOOLEAN NOT NULL,
	created_at DATETIME NOT NULL, name TEXT DEFAULT '' NOT NULL,
	CONSTRAINT pk_endpoints PRIMARY KEY (id),
	CONSTRAINT fk_endpoints_project FOREIGN KEY(project) REFERENCES projects (name)
);
INSERT INTO "endpoints" VALUES('c7bb493da13083e9','default','http://127.0.0.1:37911/hook','whsec_xn6KluELDBjYDdwYs7G3XeVGl7JLmaRpxmfvsn0aWq0=','http://127.0.0.1:35571',1,'2026-12-29 06:28:07.321303','chat');
CREATE TABLE "external_objects" (
    "object_key" TEXT NOT NULL,
    "store_id" TEXT NOT NULL,
    "workflow_uuid" TEXT NOT NULL,
    "created_at" INTEGER NOT NULL,
    PRIMARY KEY ("store_id", "object_key")
);
CREATE TABLE finding_ops (
	run_id TEXT NOT NULL,
	position INTEGER NOT NULL,
	op TEXT NOT NULL,
	created_at DATETIME NOT NULL,
	project TEXT NOT NULL,
	branch TEXT,
	precision TEXT NOT NULL,
	target TEXT NOT NULL,
	severity TEXT NOT NULL,
	stage TEXT NOT NULL,
	kind TEXT NOT NULL,
	CONSTRAINT pk_finding_ops PRIMARY KEY (run_id, position, op),
	CONSTRAINT fk_finding_ops_run_id_position FOREIGN KEY(run_id, position) REFERENCES findings (run_id, position)
);
INSERT INTO "finding_ops" VALUES('45a26c79f31cedf9',0,'Sin','2026-12-29 06:28:07.558443','default','main','fp32','planted','error','execute','values');
INSERT INTO "finding_ops" VALUES('45a26c79f31cedf9',1,'Sin','2026-12-29 06:28:07.558443','default','main','fp32','planted','error','execute','values');
CREATE TABLE findings (
	run_id TEXT NOT NULL,
	position INTEGER NOT NULL,
	severity TEXT NOT NULL,
	target TEXT NOT NULL,
	stage TEXT NOT NULL,
	kind TEXT NOT NULL,
	fingerprint TEXT NOT NULL,
	document JSON NOT NULL,
	CONSTRAINT pk_findings PRIMARY KEY (run_id, position),
	CONSTRAINT fk_findings_run_id FOREIGN KEY(run_id) REFERENCES reports (run_id)
);
INSERT INTO "findings" VALUES('45a26c79f31cedf9',0,'error','planted','execute','values','5e5fe7f7ea3d','{"severity": "error", "target": "planted", "stage": "execute", "kind": "values", "nodes": ["wrong_1"], "ops": ["Sin"], "message": "expected 0.04129072 at [2, 3], got 1.082581 (allowed error 2.1e-05); 16 of 16 values are wrong", "sample": "generated", "worst": {"tensor": "wrong_1", "index": [2, 3], "expected": 0.04129072278738022, "actual": 1.0825814008712769, "allowed": 2.101637983287219e-05, "wrong": 16, "size": 16}, "onnx_nodes": [], "layers": [], "module": "", "source": "", "remedy": "", "reproducer": "1-planted-Sin", "fingerprint": "5e5fe7f7ea3d", "change": "", "waived": ""}');
INSERT INTO "findings" VALUES('45a26c79f31cedf9',1,'error','planted','execute','values','2e7b549d8338','{"severity": "error", "target": "planted", "stage": "execute", "kind": "values", "nodes": ["wrong_2"], "ops": ["Sin"], "message": "expected 0.6241736 at [3, 0], got 2.248347 (allowed error 5e-05); 16 of 16 values are wrong", "sample": "generated", "worst": {"tensor": "wrong_2", "index": [3, 0], "expected": 0.6241735816001892, "actual": 2.248347282409668, "allowed": 5.004997001378797e-05, "wrong": 16, "size": 16}, "onnx_nodes": [], "layers": [], "module": "", "source": "", "remedy": "", "reproducer": "2-planted-Sin", "fingerprint": "2e7b549d8338", "change": "", "waived": ""}');
CREATE TABLE integrations (
	id TEXT NOT NULL,
	project TEXT NOT NULL,
	provider TEXT NOT NULL,
	base_url TEXT NOT NULL,
	repository TEXT NOT NULL,
	token TEXT NOT NULL,
	secret TEXT NOT NULL,
	workflows TEXT NOT NULL,
	artifacts TEXT NOT NULL,
	allow_forks BOOLEAN NOT NULL,
	require_model BOOLEAN NOT NULL,
	options JSON NOT NULL,
	created_at DATETIME NOT NULL,
	CONSTRAINT pk_integrations PRIMARY KEY (id),
	CONSTRAINT fk_integrations_project FOREIGN KEY(project) REFERENCES projects (name)
);
INSERT INTO "integrations" VALUES('19d4fac78c4daaca97659a67','default','github','http://127.0.0.1:37911/api/v3','acme/vision','made-up-token','whsec_HmLsk9QSMShR3hW6v+O2dGlSNmnIjrzIiJJTR6lo3PU=','*','*',0,1,'{"targets": ["planted"], "precision": "fp32", "shapes": {}, "edges": false, "seed": 0, "atol": null, "rtol": null, "search_seconds": 120.0, "source_toolchain": ""}','2026-12-29 06:28:07.405761');
CREATE TABLE model_tallies (
	branch TEXT NOT NULL,
	stage TEXT NOT NULL,
	outcome TEXT NOT NULL,
	op TEXT NOT NULL,
	target TEXT NOT NULL,
	precision TEXT NOT NULL,
	project TEXT NOT NULL,
	model TEXT NOT NULL,
	runs INTEGER NOT NULL,
	findings INTEGER NOT NULL,
	first_seen DATETIME NOT NULL,
	last_seen DATETIME NOT NULL,
	CONSTRAINT pk_model_tallies PRIMARY KEY (branch, stage, outcome, op, target, precision, project, model)
)
 WITHOUT ROWID

;
INSERT INTO "model_tallies" VALUES('','','checked','Cos','planted','fp32','default','56107609ddfb7a7b',1,0,'2026-12-29 06:28:07.558443','2026-12-29 06:28:07.558443');
INSERT INTO "model_tallies" VALUES('','','checked','MatMul','onnxruntime','fp32','default','33b6fe4ea041cfd7',1,0,'2026-12-29 06:28:18.128533','2026-12-29 06:28:18.128533');
INSERT INTO "model_tallies" VALUES('','','checked','Sin','planted','fp32','default','56107609ddfb7a7b',1,0,'2026-12-29 06:28:07.558443','2026-12-29 06:28:07.558443');
INSERT INTO "model_tallies" VALUES('','','checked','Softmax','onnxruntime','fp32','default','33b6fe4ea041cfd7',1,0,'2026-12-29 06:28:18.128533','2026-12-29 06:28:18.128533');
INSERT INTO "model_tallies" VALUES('','','checked','Softmax','planted','fp32','default','56107609ddfb7a7b',1,0,'2026-12-29 06:28:07.558443','2026-12-29 06:28:07.558443');
INSERT INTO "model_tallies" VALUES('','','checked','Sqrt','onnxruntime','fp32','default','33b6fe4ea041cfd7',1,0,'2026-12-29 06:28:18.128533','2026-12-29 06:28:18.128533');
INSERT INTO "model_tallies" VALUES('','','checked','Tanh','planted','fp32','default','56107609ddfb7a7b',1,0,'2026-12-29 06:28:07.558443','2026-12-29 06:28:07.558443');
INSERT INTO "model_tallies" VALUES('','','error','Sin','planted','fp32','default','56107609ddfb7a7b',1,2,'2026-12-29 06:28:07.558443','2026-12-29 06:28:07.558443');
INSERT INTO "model_tallies" VALUES('','execute','error','Sin','planted','fp32','default','56107609ddfb7a7b',1,2,'2026-12-29 06:28:07.558443','2026-12-29 06:28:07.558443');
INSERT INTO "model_tallies" VALUES('main','','checked','Cos','planted','fp32','default','56107609ddfb7a7b',1,0,'2026-12-29 06:28:07.558443','2026-12-29 06:28:07.558443');
INSERT INTO "model_tallies" VALUES('main','','checked','Sin','planted','fp32','default','56107609ddfb7a7b',1,0,'2026-12-29 06:28:07.558443','2026-12-29 06:28:07.558443');
INSERT INTO "model_tallies" VALUES('main','','checked','Softmax','planted','fp32','default','56107609ddfb7a7b',1,0,'2026-12-29 06:28:07.558443','2026-12-29 06:28:07.558443');
INSERT INTO "model_tallies" VALUES('main','','checked','Tanh','planted','fp32','default','56107609ddfb7a7b',1,0,'2026-12-29 06:28:07.558443','2026-12-29 06:28:07.558443');
INSERT INTO "model_tallies" VALUES('main','','error','Sin','planted','fp32','default','56107609ddfb7a7b',1,2,'2026-12-29 06:28:07.558443','2026-12-29 06:28:07.558443');
INSERT INTO "model_tallies" VALUES('main','execute','error','Sin','planted','fp32','default','56107609ddfb7a7b',1,2,'2026-12-29 06:28:07.558443','2026-12-29 06:28:07.558443');
CREATE TABLE notifications (
    message_uuid TEXT NOT NULL DEFAULT (hex(randomblob(16))) PRIMARY KEY,
    destination_uuid TEXT NOT NULL,
    topic TEXT,
    message TEXT NOT NULL,
    created_at_epoch_ms INTEGER NOT NULL DEFAULT (strftime('%s','now') * 1000), "serialization" TEXT DEFAULT NULL, "consumed" BOOLEAN NOT NULL DEFAULT FALSE, consumed_by_function_id INTEGER,
    FOREIGN KEY (destination_uuid) REFERENCES workflow_status(workflow_uuid)
        ON UPDATE CASCADE ON DELETE CASCADE
);
CREATE TABLE op_results (
	run_id TEXT NOT NULL,
	position INTEGER NOT NULL,
	target TEXT NOT NULL,
	node TEXT NOT NULL,
	op TEXT NOT NULL,
	status TEXT NOT NULL,
	error DOUBLE,
	allowed DOUBLE,
	document JSON NOT NULL,
	CONSTRAINT pk_op_results PRIMARY KEY (run_id, position),
	CONSTRAINT fk_op_results_run_id FOREIGN KEY(run_id) REFERENCES reports (run_id)
);
INSERT INTO "op_results" VALUES('45a26c79f31cedf9',0,'planted','scores','Tanh','agrees',0.0,4.26170642928311e-05,'{"target": "planted", "node": "scores", "op": "Tanh", "status": "agrees", "error": 0, "allowed": 4.26170642928311e-05, "accumulated": 0.0, "noise_db": null, "reason": "", "signature": "(float32[4,4])", "inputs": []}');
INSERT INTO "op_results" VALUES('45a26c79f31cedf9',1,'planted','wrong_1','Sin','guilty',1.04129064083099365234e+00,2.10163798328721895813e-05,'{"target": "planted", "node": "wrong_1", "op": "Sin", "status": "guilty", "error": 1.0412906408309937, "allowed": 2.101637983287219e-05, "accumulated": 1.7596334218978882, "noise_db": null, "reason": "", "signature": "(float32[4,4])", "inputs": ["scores"]}');
INSERT INTO "op_results" VALUES('45a26c79f31cedf9',2,'planted','right','Cos','downstream',0.0,6.28753653718863752186e-05,'{"target": "planted", "node": "right", "op": "Cos", "status": "downstream", "error": 0, "allowed": 6.287536537188638e-05, "accumulated": 1.5376133918762207, "noise_db": null, "reason": "", "signature": "(float32[4,4])", "inputs": ["wrong_1"]}');
INSERT INTO "op_results" VALUES('45a26c79f31cedf9',3,'planted','wrong_2','Sin','guilty',1.62113523483276367187e+00,4.95627537020482122898e-05,'{"target": "planted", "node": "wrong_2", "op": "Sin", "status": "guilty", "error": 1.6211352348327637, "allowed": 4.956275370204821e-05, "accumulated": 1.9267597198486328, "noise_db": null, "reason": "", "signature": "(float32[4,4])", "inputs": ["right"]}');
INSERT INTO "op_results" VALUES('45a26c79f31cedf9',4,'planted','y','Softmax','downstream',0.0,1.79136744489472519419e-05,'{"target": "planted", "node": "y", "op": "Softmax", "status": "downstream", "error": 0, "allowed": 1.7913674448947252e-05, "accumulated": 0.5437444448471069, "noise_db": null, "reason": "", "signature": "(float32[4,4])", "inputs": ["wrong_2"]}');
INSERT INTO "op_results" VALUES('53ab8062b14b0724',0,'onnxruntime','logits','MatMul','agrees',0.0,1.4014961084948839888e-04,'{"target": "onnxruntime", "node": "logits", "op": "MatMul", "status": "agrees", "error": 0, "allowed": 0.0001401496108494884, "accumulated": null, "noise_db": null, "reason": "", "signature": "(float32[3,8], const float32[8,4])", "inputs": []}');
INSERT INTO "op_results" VALUES('53ab8062b14b0724',1,'onnxruntime','softmax','Softmax','agrees',0.0,2.60934108429714181056e-05,'{"target": "onnxruntime", "node": "softmax", "op": "Softmax", "status": "agrees", "error": 0, "allowed": 2.6093410842971418e-05, "accumulated": null, "noise_db": null, "reason": "", "signature": "(float32[3,4]) axis=1", "inputs": ["logits"]}');
INSERT INTO "op_results" VALUES('53ab8062b14b0724',2,'onnxruntime','y','Sqrt','agrees',0.0,2.38418569627659153605e-07,'{"target": "onnxruntime", "node": "y", "op": "Sqrt", "status": "agrees", "error": 0, "allowed": 2.3841856962765915e-07, "accumulated": null, "noise_db": null, "reason": "", "signature": "(float32[3,4])", "inputs": ["softmax"]}');
CREATE TABLE "operation_outputs" (
    workflow_uuid TEXT NOT NULL,
    function_id INTEGER NOT NULL,
    function_name TEXT NOT NULL DEFAULT '',
    output TEXT,
    error TEXT,
    child_workflow_id TEXT,
    started_at_epoch_ms INTEGER,
    completed_at_epoch_ms INTEGER,
    serialization TEXT,
    application_name TEXT DEFAULT NULL,
    retention_timestamp INTEGER NOT NULL DEFAULT (strftime('%s','now') * 1000),
    PRIMARY KEY (workflow_uuid, function_id)
);
INSERT INTO "operation_outputs" VALUES('45a26c79f31cedf9-1fd58d2b',1,'verify','null',NULL,NULL,1798525687673,1798525697998,'portable_json','opblame',1798525698000);
INSERT INTO "operation_outputs" VALUES('53ab8062b14b0724-e966c51f',1,'verify','null',NULL,NULL,1798525698370,1798525703641,'portable_json','opblame',1798525703000);
INSERT INTO "operation_outputs" VALUES('454bea9b958f695c-6ff33459',1,'sweep','null',NULL,NULL,1798525704010,1798525725135,'portable_json','opblame',1798525725000);
CREATE TABLE projects (
	name TEXT NOT NULL,
	created_at DATETIME NOT NULL,
	CONSTRAINT pk_projects PRIMARY KEY (name)
);
INSERT INTO "projects" VALUES('default','2026-12-29 06:28:07.236215');
CREATE TABLE queues (
    queue_id TEXT PRIMARY KEY DEFAULT (hex(randomblob(16))),
    name TEXT NOT NULL UNIQUE,
    concurrency INTEGER,
    worker_concurrency INTEGER,
    rate_limit_max INTEGER,
    rate_limit_period_sec REAL,
    priority_enabled BOOLEAN NOT NULL DEFAULT FALSE,
    partition_queue BOOLEAN NOT NULL DEFAULT FALSE,
    polling_interval_sec REAL NOT NULL DEFAULT 1.0,
    created_at INTEGER NOT NULL DEFAULT (strftime('%s','now') * 1000),
    updated_at INTEGER NOT NULL DEFAULT (strftime('%s','now') * 1000)
, "application_name" TEXT DEFAULT NULL, "partition_concurrency" INTEGER DEFAULT NULL, "partition_worker_concurrency" INTEGER DEFAULT NULL, "partition_rate_limit_max" INTEGER DEFAULT NULL, "partition_rate_limit_period_sec" REAL DEFAULT NULL);
INSERT INTO "queues" VALUES('F67A34C2847FEC75126F4FD6C319A014','verify:onnxruntime+openvino+planted+pt2+tensorrt-network',NULL,1,NULL,NULL,1,0,0.1,1798525687000,1798525687137,'opblame',NULL,NULL,NULL,NULL);
CREATE TABLE reports (
	run_id TEXT NOT NULL,
	summary TEXT NOT NULL,
	document TEXT NOT NULL,
	CONSTRAINT pk_reports PRIMARY KEY (run_id),
	CONSTRAINT fk_reports_run_id FOREIGN KEY(run_id) REFERENCES runs (id)
);
INSERT INTO "reports" VALUES('45a26c79f31cedf9','{"format":1,"verdict":"fail","findings":[{"severity":"error","target":"planted","stage":"execute","kind":"values","nodes":["wrong_1"],"ops":["Sin"],"message":"expected 0.04129072 at [2, 3], got 1.082581 (allowed error 2.1e-05); 16 of 16 values are wrong","sample":"generated","worst":{"tensor":"wrong_1","index":[2,3],"expected":0.04129072278738022,"actual":1.0825814008712769,"allowed":0.00002101637983287219,"wrong":16,"size":16},"onnx_nodes":[],"layers":[],"module":"","source":"","remedy":"","reproducer":"1-planted-Sin","fingerprint":"5e5fe7f7ea3d","change":"","waived":""},{"severity":"error","target":"planted","stage":"execute","kind":"values","nodes":["wrong_2"],"ops":["Sin"],"message":"expected 0.6241736 at [3, 0], got 2.248347 (allowed error 5e-05); 16 of 16 values are wrong","sample":"generated","worst":{"tensor":"wrong_2","index":[3,0],"expected":0.6241735816001892,"actual":2.248347282409668,"allowed":0.00005004997001378797,"wrong":16,"size":16},"onnx_nodes":[],"layers":[],"module":"","source":"","remedy":"","reproducer":"2-planted-Sin","fingerprint":"2e7b549d8338","change":"","waived":""}],"model":{"name":"values.onnx","format":"onnx","nodes":5,"converted":""},"precision":"fp32","targets":[{"name":"planted","verdict":"fail","version":"1.0","builds":4,"not_checked":[],"notes":[]}],"outputs":[{"target":"planted","name":"y","agrees":false,"atol_needed":0.55,"rtol_needed":2.1}],"samples":[{"name":"generated","origin":"generated","tensors":{"x":"float32[4,4]"},"rejected":""},{"name":"generated #2","origin":"generated","tensors":{"x":"float32[4,4]"},"rejected":""},{"name":"probe: zeros","origin":"probe","tensors":{"x":"float32[4,4]"},"rejected":""},{"name":"probe: zero rows","origin":"probe","tensors":{"x":"float32[4,4]"},"rejected":""},{"name":"probe: exact multiples","origin":"probe","tensors":{"x":"float32[4,4]"},"rejected":""},{"name":"probe: ties and halves","origin":"probe","tensors":{"x":"float32[4,4]"},"rejected":""},{"name":"probe: rows near 100","origin":"probe","tensors":{"x":"float32[4,4]"},"rejected":""},{"name":"probe: magnitudes near 100","origin":"probe","tensors":{"x":"float32[4,4]"},"rejected":""},{"name":"probe: magnitudes near 1e20","origin":"probe","tensors":{"x":"float32[4,4]"},"rejected":""},{"name":"probe: tiny values","origin":"probe","tensors":{"x":"float32[4,4]"},"rejected":""}],"seed":0,"notes":[],"environment":{"opblame":"0.1.0","python":"3.11.7","planted":"1.0","onnxruntime":"1.32.0","onnx":"1.24.0","openvino":"2026.5.1","machine":"Linux x86_64","cpus":"2"},"seconds":6.06,"baseline":null,"upgrades":[]}','{"format":1,"verdict":"fail","findings":[{"severity":"error","target":"planted","stage":"execute","kind":"values","nodes":["wrong_1"],"ops":["Sin"],"message":"expected 0.04129072 at [2, 3], got 1.082581 (allowed error 2.1e-05); 16 of 16 values are wrong","sample":"generated","worst":{"tensor":"wrong_1","index":[2,3],"expected":0.04129072278738022,"actual":1.0825814008712769,"allowed":0.00002101637983287219,"wrong":16,"size":16},"onnx_nodes":[],"layers":[],"module":"","source":"","remedy":"","reproducer":"1-planted-Sin","fingerprint":"5e5fe7f7ea3d","change":"","waived":""},{"severity":"error","target":"planted","stage":"execute","kind":"values","nodes":["wrong_2"],"ops":["Sin"],"message":"expected 0.6241736 at [3, 0], got 2.248347 (allowed error 5e-05); 16 of 16 values are wrong","sample":"generated","worst":{"tensor":"wrong_2","index":[3,0],"expected":0.6241735816001892,"actual":2.248347282409668,"allowed":0.00005004997001378797,"wrong":16,"size":16},"onnx_nodes":[],"layers":[],"module":"","source":"","remedy":"","reproducer":"2-planted-Sin","fingerprint":"2e7b549d8338","change":"","waived":""}],"model":{"name":"values.onnx","format":"onnx","nodes":5,"converted":""},"precision":"fp32","targets":[{"name":"planted","verdict":"fail","version":"1.0","builds":4,"not_checked":[],"notes":[]}],"ops":[{"target":"planted","node":"scores","op":"Tanh","status":"agrees","error":0,"allowed":0.0000426170642928311,"accumulated":0.0,"noise_db":null,"reason":"","signature":"(float32[4,4])","inputs":[]},{"target":"planted","node":"wrong_1","op":"Sin","status":"guilty","error":1.0412906408309937,"allowed":0.00002101637983287219,"accumulated":1.7596334218978882,"noise_db":null,"reason":"","signature":"(float32[4,4])","inputs":["scores"]},{"target":"planted","node":"right","op":"Cos","status":"downstream","error":0,"allowed":0.00006287536537188638,"accumulated":1.5376133918762207,"noise_db":null,"reason":"","signature":"(float32[4,4])","inputs":["wrong_1"]},{"target":"planted","node":"wrong_2","op":"Sin","status":"guilty","error":1.6211352348327637,"allowed":0.00004956275370204821,"accumulated":1.9267597198486328,"noise_db":null,"reason":"","signature":"(float32[4,4])","inputs":["right"]},{"target":"planted","node":"y","op":"Softmax","status":"downstream","error":0,"allowed":0.000017913674448947252,"accumulated":0.5437444448471069,"noise_db":null,"reason":"","signature":"(float32[4,4])","inputs":["wrong_2"]}],"outputs":[{"target":"planted","name":"y","agrees":false,"atol_needed":0.55,"rtol_needed":2.1}],"samples":[{"name":"generated","origin":"generated","tensors":{"x":"float32[4,4]"},"rejected":""},{"name":"generated #2","origin":"generated","tensors":{"x":"float32[4,4]"},"rejected":""},{"name":"probe: zeros","origin":"probe","tensors":{"x":"float32[4,4]"},"rejected":""},{"name":"probe: zero rows","origin":"probe","tensors":{"x":"float32[4,4]"},"rejected":""},{"name":"probe: exact multiples","origin":"probe","tensors":{"x":"float32[4,4]"},"rejected":""},{"name":"probe: ties and halves","origin":"probe","tensors":{"x":"float32[4,4]"},"rejected":""},{"name":"probe: rows near 100","origin":"probe","tensors":{"x":"float32[4,4]"},"rejected":""},{"name":"probe: magnitudes near 100","origin":"probe","tensors":{"x":"float32[4,4]"},"rejected":""},{"name":"probe: magnitudes near 1e20","origin":"probe","tensors":{"x":"float32[4,4]"},"rejected":""},{"name":"probe: tiny values","origin":"probe","tensors":{"x":"float32[4,4]"},"rejected":""}],"seed":0,"notes":[],"environment":{"opblame":"0.1.0","python":"3.11.7","planted":"1.0","onnxruntime":"1.32.0","onnx":"1.24.0","openvino":"2026.5.1","machine":"Linux x86_64","cpus":"2"},"seconds":6.06,"baseline":null,"upgrades":[]}');
INSERT INTO "reports" VALUES('53ab8062b14b0724','{"format":1,"verdict":"pass","findings":[],"model":{"name":"healthy.onnx","format":"onnx","nodes":3,"converted":""},"precision":"fp32","targets":[{"name":"onnxruntime","verdict":"pass","version":"1.32.0","builds":6,"not_checked":[],"notes":[]}],"outputs":[{"target":"onnxruntime","name":"y","agrees":true,"atol_needed":0.0,"rtol_needed":0.0}],"samples":[{"name":"generated batch=3","origin":"generated","tensors":{"x":"float32[3,8]"},"rejected":""},{"name":"probe: zeros","origin":"probe","tensors":{"x":"float32[3,8]"},"rejected":""},{"name":"probe: zero rows","origin":"probe","tensors":{"x":"float32[3,8]"},"rejected":""},{"name":"probe: exact multiples","origin":"probe","tensors":{"x":"float32[3,8]"},"rejected":""},{"name":"probe: ties and halves","origin":"probe","tensors":{"x":"float32[3,8]"},"rejected":""},{"name":"probe: rows near 100","origin":"probe","tensors":{"x":"float32[3,8]"},"rejected":""},{"name":"probe: magnitudes near 100","origin":"probe","tensors":{"x":"float32[3,8]"},"rejected":""},{"name":"probe: magnitudes near 1e20","origin":"probe","tensors":{"x":"float32[3,8]"},"rejected":""},{"name":"probe: tiny values","origin":"probe","tensors":{"x":"float32[3,8]"},"rejected":""},{"name":"probe: axes of size 1","origin":"probe","tensors":{"x":"float32[1,8]"},"rejected":""},{"name":"probe: empty batch","origin":"probe","tensors":{"x":"float32[0,8]"},"rejected":""}],"seed":0,"notes":[],"environment":{"opblame":"0.1.0","python":"3.11.7","onnxruntime":"1.32.0","onnx":"1.24.0","machine":"Linux x86_64","cpus":"2"},"seconds":2.56,"baseline":null,"upgrades":[]}','{"format":1,"verdict":"pass","findings":[],"model":{"name":"healthy.onnx","format":"onnx","nodes":3,"converted":""},"precision":"fp32","targets":[{"name":"onnxruntime","verdict":"pass","version":"1.32.0","builds":6,"not_checked":[],"notes":[]}],"ops":[{"target":"onnxruntime","node":"logits","op":"MatMul","status":"agrees","error":0,"allowed":0.0001401496108494884,"accumulated":null,"noise_db":null,"reason":"","signature":"(float32[3,8], const float32[8,4])","inputs":[]},{"target":"onnxruntime","node":"softmax","op":"Softmax","status":"agrees","error":0,"allowed":0.000026093410842971418,"accumulated":null,"noise_db":null,"reason":"","signature":"(float32[3,4]) axis=1","inputs":["logits"]},{"target":"onnxruntime","node":"y","op":"Sqrt","status":"agrees","error":0,"allowed":2.3841856962765915e-7,"accumulated":null,"noise_db":null,"reason":"","signature":"(float32[3,4])","inputs":["softmax"]}],"outputs":[{"target":"onnxruntime","name":"y","agrees":true,"atol_needed":0.0,"rtol_needed":0.0}],"samples":[{"name":"generated batch=3","origin":"generated","tensors":{"x":"float32[3,8]"},"rejected":""},{"name":"probe: zeros","origin":"probe","tensors":{"x":"float32[3,8]"},"rejected":""},{"name":"probe: zero rows","origin":"probe","tensors":{"x":"float32[3,8]"},"rejected":""},{"name":"probe: exact multiples","origin":"probe","tensors":{"x":"float32[3,8]"},"rejected":""},{"name":"probe: ties and halves","origin":"probe","tensors":{"x":"float32[3,8]"},"rejected":""},{"name":"probe: rows near 100","origin":"probe","tensors":{"x":"float32[3,8]"},"rejected":""},{"name":"probe: magnitudes near 100","origin":"probe","tensors":{"x":"float32[3,8]"},"rejected":""},{"name":"probe: magnitudes near 1e20","origin":"probe","tensors":{"x":"float32[3,8]"},"rejected":""},{"name":"probe: tiny values","origin":"probe","tensors":{"x":"float32[3,8]"},"rejected":""},{"name":"probe: axes of size 1","origin":"probe","tensors":{"x":"float32[1,8]"},"rejected":""},{"name":"probe: empty batch","origin":"probe","tensors":{"x":"float32[0,8]"},"rejected":""}],"seed":0,"notes":[],"environment":{"opblame":"0.1.0","python":"3.11.7","onnxruntime":"1.32.0","onnx":"1.24.0","machine":"Linux x86_64","cpus":"2"},"seconds":2.56,"baseline":null,"upgrades":[]}');
CREATE TABLE run_files (
	run_id TEXT NOT NULL,
	position INTEGER NOT NULL,
	role TEXT NOT NULL,
	name TEXT NOT NULL,
	sha256 TEXT NOT NULL,
	size BIGINT NOT NULL,
	CONSTRAINT pk_run_files PRIMARY KEY (run_id, position),
	CONSTRAINT fk_run_files_run_id FOREIGN KEY(run_id) REFERENCES runs (id)
);
INSERT INTO "run_files" VALUES('45a26c79f31cedf9',0,'model','values.onnx','2f0fcf45bfbd41f523a024bd2f7733550c28087d3c987e124e8ba6627fda06a3',214);
INSERT INTO "run_files" VALUES('45a26c79f31cedf9',1,'reproducers','reproducers.zip','0eb243289e0d625922f44ec760bdf11593ae33bb3bb6cc1dac1a2ed13169d40d',4789);
INSERT INTO "run_files" VALUES('53ab8062b14b0724',0,'model','healthy.onnx','2be9e52dd094de8808497bcf510c5952e1b79693c87783878c316cb4628573fc',329);
INSERT INTO "run_files" VALUES('ba227ae172f66ccb',0,'model','values.onnx','2f0fcf45bfbd41f523a024bd2f7733550c28087d3c987e124e8ba6627fda06a3',214);
CREATE TABLE runs (
	id TEXT NOT NULL,
	project TEXT NOT NULL,
	model TEXT NOT NULL,
	model_sha256 TEXT NOT NULL,
	precision TEXT NOT NULL,
	options JSON NOT NULL,
	save_engine BOOLEAN NOT NULL,
	needs JSON NOT NULL,
	request_digest TEXT NOT NULL,
	idempotency_key TEXT,
	rerun_of TEXT,
	name TEXT NOT NULL,
	repository TEXT,
	"commit" TEXT,
	branch TEXT,
	default_branch TEXT,
	pull_request INTEGER,
	on_default_branch BOOLEAN NOT NULL,
	baseline TEXT,
	status TEXT NOT NULL,
	progress TEXT NOT NULL,
	queue TEXT,
	job TEXT,
	worker TEXT,
	failed_attempts INTEGER NOT NULL,
	verdict TEXT,
	errors INTEGER NOT NULL,
	warnings INTEGER NOT NULL,
	error TEXT,
	fingerprint TEXT,
	reused_from TEXT,
	created_at DATETIME NOT NULL,
	started_at DATETIME,
	finished_at DATETIME,
	CONSTRAINT pk_runs PRIMARY KEY (id),
	CONSTRAINT fk_runs_project FOREIGN KEY(project) REFERENCES projects (name),
	CONSTRAINT uq_runs_project_idempotency_key UNIQUE (project, idempotency_key)
);
INSERT INTO "runs" VALUES('45a26c79f31cedf9','default','values.onnx','2f0fcf45bfbd41f523a024bd2f7733550c28087d3c987e124e8ba6627fda06a3','fp32','{"targets": ["planted"], "precision": "fp32", "shapes": {}, "edges": false, "seed": 0, "atol": null, "rtol": null, "search_seconds": 120.0, "source_toolchain": ""}',0,'["planted"]','1ebdc5db78a42413c1c44305d815d52676c1ddfefce8f9a76c11336ef10c7c98',NULL,NULL,'values.onnx','acme/vision',NULL,'main','main',NULL,1,NULL,'done','','verify:onnxruntime+openvino+planted+pt2+tensorrt-network','45a26c79f31cedf9-1fd58d2b','66670ed9393c',0,'fail',2,0,NULL,'64c64fa71f5344ef916b64ae38e73eb7f4d5ba5248fb58878eee23ecc34d4669',NULL,'2026-12-29 06:28:07.558443','2026-12-29 06:28:07.682425','2026-12-29 06:28:17.693060');
INSERT INTO "runs" VALUES('53ab8062b14b0724','default','healthy.onnx','2be9e52dd094de8808497bcf510c5952e1b79693c87783878c316cb4628573fc','fp32','{"targets": ["onnxruntime"], "precision": "fp32", "shapes": {"x": [[3, 8]]}, "edges": false, "seed": 0, "atol": null, "rtol": null, "search_seconds": 120.0, "source_toolchain": ""}',0,'["onnxruntime"]','662861eb63579e6d217792afad8154065f69846b88f3d7e016f9be0f7c9abea2',NULL,NULL,'healthy.onnx',NULL,NULL,NULL,NULL,NULL,0,NULL,'done','','verify:onnxruntime+openvino+planted+pt2+tensorrt-network','53ab8062b14b0724-e966c51f','66670ed9393c',0,'pass',0,0,NULL,'64c64fa71f5344ef916b64ae38e73eb7f4d5ba5248fb58878eee23ecc34d4669',NULL,'2026-12-29 06:28:18.128533','2026-12-29 06:28:18.372760','2026-12-29 06:28:23.548948');
INSERT INTO "runs" VALUES('ba227ae172f66ccb','default','values.onnx','2f0fcf45bfbd41f523a024bd2f7733550c28087d3c987e124e8ba6627fda06a3','fp32','{"targets": ["planted"], "precision": "fp32", "shapes": {}, "edges": false, "seed": 2, "atol": null, "rtol": null, "search_seconds": 120.0, "source_toolchain": ""}',0,'["planted"]','94ecca10a178658bfab57f944b28a7b7199e5b67e0ee39f86b55d616a73cfce3',NULL,NULL,'values.onnx','acme/vision',NULL,'topic','main',NULL,0,'45a26c79f31cedf9','queued','','verify:onnxruntime+openvino+planted+pt2+tensorrt-network','ba227ae172f66ccb-9a390154',NULL,0,NULL,0,0,NULL,NULL,NULL,'2026-12-29 06:28:46.453522',NULL,NULL);
CREATE TABLE sign_ins (
	digest TEXT NOT NULL,
	token_digest TEXT NOT NULL,
	expires_at DATETIME NOT NULL,
	CONSTRAINT pk_sign_ins PRIMARY KEY (digest)
);
CREATE TABLE streams (
    workflow_uuid TEXT NOT NULL,
    key TEXT NOT NULL,
    value TEXT NOT NULL,
    "offset" INTEGER NOT NULL, function_id INTEGER NOT NULL DEFAULT 0, "serialization" TEXT DEFAULT NULL,
    PRIMARY KEY (workflow_uuid, key, "offset"),
    FOREIGN KEY (workflow_uuid) REFERENCES workflow_status(workflow_uuid)
        ON UPDATE CASCADE ON DELETE CASCADE
);
CREATE TABLE sweep_cases (
	version_id INTEGER NOT NULL,
	name TEXT NOT NULL,
	sweep_id TEXT NOT NULL,
	suite TEXT NOT NULL,
	op TEXT NOT NULL,
	outcome TEXT NOT NULL,
	detail TEXT NOT NULL,
	reproducer TEXT NOT NULL,
	created_at DATETIME NOT NULL,
	standing BOOLEAN NOT NULL,
	CONSTRAINT pk_sweep_cases PRIMARY KEY (version_id, name, sweep_id),
	CONSTRAINT fk_sweep_cases_sweep_id FOREIGN KEY(sweep_id) REFERENCES sweeps (id) ON DELETE CASCADE,
	CONSTRAINT fk_sweep_cases_version_id FOREIGN KEY(version_id) REFERENCES swept_versions (id)
);
INSERT INTO "sweep_cases" VALUES(1,'test_softsign','f40acfdaaefc5ad6','node','Softsign','wrong','expected 0.04375629 at [1, 1, 1], got 1.087513 (allowed error 1.7e-05); 60 of 60 values are wrong','e23066559aa1-planted-Softsign','2026-12-29 06:28:45.073691',1);
INSERT INTO "sweep_cases" VALUES(1,'test_softsign_example','f40acfdaaefc5ad6','node','Softsign','wrong','expected 0 at [1], got 1 (allowed error 1.5e-05); 3 of 3 values are wrong','de435e13345f-planted-Softsign','2026-12-29 06:28:45.073691',1);
CREATE TABLE sweep_parts (
	sweep_id TEXT NOT NULL,
	turn INTEGER NOT NULL,
	target TEXT NOT NULL,
	number INTEGER NOT NULL,
	version TEXT,
	report TEXT,
	id TEXT NOT NULL,
	needs JSON NOT NULL,
	status TEXT NOT NULL,
	progress TEXT NOT NULL,
	queue TEXT,
	job TEXT,
	worker TEXT,
	failed_attempts INTEGER NOT NULL,
	error TEXT,
	created_at DATETIME NOT NULL,
	started_at DATETIME,
	finished_at DATETIME,
	CONSTRAINT pk_sweep_parts PRIMARY KEY (id),
	CONSTRAINT fk_sweep_parts_sweep_id FOREIGN KEY(sweep_id) REFERENCES sweeps (id) ON DELETE CASCADE,
	CONSTRAINT uq_sweep_parts_sweep_id_turn UNIQUE (sweep_id, turn)
);
INSERT INTO "sweep_parts" VALUES('f40acfdaaefc5ad6',0,'planted',4,'1.0',NULL,'454bea9b958f695c','["planted"]','done','','verify:onnxruntime+openvino+planted+pt2+tensorrt-network','454bea9b958f695c-6ff33459','66670ed9393c',0,NULL,'2026-12-29 06:28:23.854285','2026-12-29 06:28:24.013671','2026-12-29 06:28:45.083568');
CREATE TABLE sweep_reproducers (
	sweep_id TEXT NOT NULL,
	name TEXT NOT NULL,
	sha256 TEXT NOT NULL,
	start BIGINT NOT NULL,
	size BIGINT NOT NULL,
	CONSTRAINT pk_sweep_reproducers PRIMARY KEY (sweep_id, name),
	CONSTRAINT fk_sweep_reproducers_sweep_id FOREIGN KEY(sweep_id) REFERENCES sweeps (id) ON DELETE CASCADE
);
INSERT INTO "sweep_reproducers" VALUES('f40acfdaaefc5ad6','de435e13345f-planted-Softsign','2fc897fd5c08c9bf66b4ebce8110241de04ef154acc39cfa687d70dc054e54af',0,2465);
INSERT INTO "sweep_reproducers" VALUES('f40acfdaaefc5ad6','e23066559aa1-planted-Softsign','2fc897fd5c08c9bf66b4ebce8110241de04ef154acc39cfa687d70dc054e54af',2465,3011);
CREATE TABLE sweeps (
	id TEXT NOT NULL,
	project TEXT NOT NULL,
	options JSON NOT NULL,
	idempotency_key TEXT,
	status TEXT NOT NULL,
	verdict TEXT,
	results JSON NOT NULL,
	report TEXT,
	created_at DATETIME NOT NULL,
	started_at DATETIME,
	finished_at DATETIME,
	CONSTRAINT pk_sweeps PRIMARY KEY (id),
	CONSTRAINT fk_sweeps_project FOREIGN KEY(project) REFERENCES projects (name),
	CONSTRAINT uq_sweeps_project_idempotency_key UNIQUE (project, idempotency_key)
);
INSERT INTO "sweeps" VALUES('f40acfdaaefc5ad6','default','{"targets": ["planted"], "suites": ["node"], "ops": ["Softsign"]}',NULL,'done','fail','[{"target": "planted", "cases": {"wrong": 2}, "version": "1.0", "verdict": "fail", "not_checked": []}]','{"format":1,"verdict":"fail","findings":[{"severity":"error","target":"planted","stage":"execute","kind":"values","nodes":["test_softsign"],"ops":["Softsign"],"message":"expected 0.04375629 at [1, 1, 1], got 1.087513 (allowed error 1.7e-05); 60 of 60 values are wrong","sample":"","worst":{"tensor":"y","index":[1,1,1],"expected":0.04375629499554634,"actual":1.0875126123428345,"allowed":0.00001720171894703526,"wrong":60,"size":60},"onnx_nodes":[],"layers":[],"module":"","source":"","remedy":"","reproducer":"e23066559aa1-planted-Softsign","fingerprint":"e23066559aa1","change":"","waived":""},{"severity":"error","target":"planted","stage":"execute","kind":"values","nodes":["test_softsign_example"],"ops":["Softsign"],"message":"expected 0 at [1], got 1 (allowed error 1.5e-05); 3 of 3 values are wrong","sample":"","worst":{"tensor":"y","index":[1],"expected":0.0,"actual":1.0,"allowed":0.000014600096619687974,"wrong":3,"size":3},"onnx_nodes":[],"layers":[],"module":"","source":"","remedy":"","reproducer":"de435e13345f-planted-Softsign","fingerprint":"de435e13345f","change":"","waived":""}],"targets":[{"name":"planted","version":"1.0","versions":{"planted":"1.0"},"verdict":"fail","not_checked":[],"notes":[]}],"cases":[{"case":"test_softsign","suite":"node","op":"Softsign","target":"planted","version":"1.0","outcome":"wrong","detail":"expected 0.04375629 at [1, 1, 1], got 1.087513 (allowed error 1.7e-05); 60 of 60 values are wrong","reproducer":"e23066559aa1-planted-Softsign"},{"case":"test_softsign_example","suite":"node","op":"Softsign","target":"planted","version":"1.0","outcome":"wrong","detail":"expected 0 at [1], got 1 (allowed error 1.5e-05); 3 of 3 values are wrong","reproducer":"de435e13345f-planted-Softsign"}],"changes":[],"parts":[4],"environment":{"opblame":"0.1.0","python":"3.11.7","onnxruntime":"1.32.0","onnx":"1.24.0","openvino":"2026.5.1","machine":"Linux x86_64","cpus":"2"},"seconds":17.38}','2026-12-29 06:28:23.852580','2026-12-29 06:28:24.013929','2026-12-29 06:28:45.100762');
CREATE TABLE swept_versions (
	id INTEGER NOT NULL PRIMARY KEY AUTOINCREMENT,
	project TEXT NOT NULL,
	target TEXT NOT NULL,
	version TEXT NOT NULL,
	CONSTRAINT fk_swept_versions_project FOREIGN KEY(project) REFERENCES projects (name),
	CONSTRAINT uq_swept_versions_project_target_version UNIQUE (project, target, version)
);
INSERT INTO "swept_versions" VALUES(1,'default','planted','1.0');
CREATE TABLE tokens (
	id TEXT NOT NULL,
	project TEXT NOT NULL,
	name TEXT NOT NULL,
	scope TEXT NOT NULL,
	digest TEXT NOT NULL,
	created_at DATETIME NOT NULL,
	revoked_at DATETIME,
	CONSTRAINT pk_tokens PRIMARY KEY (id),
	CONSTRAINT fk_tokens_project FOREIGN KEY(project) REFERENCES projects (name),
	CONSTRAINT uq_tokens_digest UNIQUE (digest)
);
INSERT INTO "tokens" VALUES('081c0c1be2b4bae8','default','ci','write','624b955ff6040d8ff92ba8dfcde36237ee40304ba82914946752576ec31b341e','2026-12-29 06:28:07.250967',NULL);
CREATE TABLE trait_tallies (
	op TEXT NOT NULL,
	target TEXT NOT NULL,
	precision TEXT NOT NULL,
	project TEXT NOT NULL,
	facet TEXT NOT NULL,
	value TEXT NOT NULL,
	errors BIGINT NOT NULL,
	warnings BIGINT NOT NULL,
	passes BIGINT NOT NULL,
	CONSTRAINT pk_trait_tallies PRIMARY KEY (op, target, precision, project, facet, value)
)
 WITHOUT ROWID

;
INSERT INTO "trait_tallies" VALUES('Cos','planted','fp32','default','(shapes)','[4,4]',0,0,1);
INSERT INTO "trait_tallies" VALUES('Cos','planted','fp32','default','(types)','float32',0,0,1);
INSERT INTO "trait_tallies" VALUES('MatMul','onnxruntime','fp32','default','(shapes)','[3,8] [8,4]',0,0,1);
INSERT INTO "trait_tallies" VALUES('MatMul','onnxruntime','fp32','default','(types)','float32, float32',0,0,1);
INSERT INTO "trait_tallies" VALUES('Sin','planted','fp32','default','(shapes)','[4,4]',2,0,0);
INSERT INTO "trait_tallies" VALUES('Sin','planted','fp32','default','(types)','float32',2,0,0);
INSERT INTO "trait_tallies" VALUES('Softmax','onnxruntime','fp32','default','(shapes)','[3,4]',0,0,1);
INSERT INTO "trait_tallies" VALUES('Softmax','onnxruntime','fp32','default','(types)','float32',0,0,1);
INSERT INTO "trait_tallies" VALUES('Softmax','onnxruntime','fp32','default','axis','1',0,0,1);
INSERT INTO "trait_tallies" VALUES('Softmax','planted','fp32','default','(shapes)','[4,4]',0,0,1);
INSERT INTO "trait_tallies" VALUES('Softmax','planted','fp32','default','(types)','float32',0,0,1);
INSERT INTO "trait_tallies" VALUES('Sqrt','onnxruntime','fp32','default','(shapes)','[3,4]',0,0,1);
INSERT INTO "trait_tallies" VALUES('Sqrt','onnxruntime','fp32','default','(types)','float32',0,0,1);
INSERT INTO "trait_tallies" VALUES('Tanh','planted','fp32','default','(shapes)','[4,4]',0,0,1);
INSERT INTO "trait_tallies" VALUES('Tanh','planted','fp32','default','(types)','float32',0,0,1);
CREATE TABLE version_tallies (
	op TEXT NOT NULL,
	target TEXT NOT NULL,
	precision TEXT NOT NULL,
	project TEXT NOT NULL,
	model TEXT NOT NULL,
	version TEXT NOT NULL,
	errors INTEGER NOT NULL,
	warnings INTEGER NOT NULL,
	passes INTEGER NOT NULL,
	CONSTRAINT pk_version_tallies PRIMARY KEY (op, target, precision, project, model, version)
)
 WITHOUT ROWID

;
INSERT INTO "version_tallies" VALUES('Cos','planted','fp32','default','56107609ddfb7a7b','planted 1.0',0,0,1);
INSERT INTO "version_tallies" VALUES('MatMul','onnxruntime','fp32','default','33b6fe4ea041cfd7','onnxruntime 1.32.0',0,0,1);
INSERT INTO "version_tallies" VALUES('Sin','planted','fp32','default','56107609ddfb7a7b','planted 1.0',1,0,0);
INSERT INTO "version_tallies" VALUES('Softmax','onnxruntime','fp32','default','33b6fe4ea041cfd7','onnxruntime 1.32.0',0,0,1);
INSERT INTO "version_tallies" VALUES('Softmax','planted','fp32','default','56107609ddfb7a7b','planted 1.0',0,0,1);
INSERT INTO "version_tallies" VALUES('Sqrt','onnxruntime','fp32','default','33b6fe4ea041cfd7','onnxruntime 1.32.0',0,0,1);
INSERT INTO "version_tallies" VALUES('Tanh','planted','fp32','default','56107609ddfb7a7b','planted 1.0',0,0,1);
CREATE TABLE workers (
	id TEXT NOT NULL,
	host TEXT NOT NULL,
	abilities JSON NOT NULL,
	problems JSON NOT NULL,
	versions JSON NOT NULL,
	gpu TEXT,
	sandbox TEXT NOT NULL,
	fingerprint TEXT NOT NULL,
	draining BOOLEAN NOT NULL,
	started_at DATETIME NOT NULL,
	alive_until DATETIME NOT NULL,
	CONSTRAINT pk_workers PRIMARY KEY (id)
);
INSERT INTO "workers" VALUES('66670ed9393c','vm','["onnxruntime", "openvino", "planted", "pt2", "tensorrt-network"]','{"tensorrt": "it has no GPU of its own.", "onnxruntime-cuda": "it has no GPU of its own.", "torch-cuda": "it has no GPU of its own.", "torch-tensorrt": "it has no GPU of its own.", "torch-tensorrt-network": "it is not installed. Run: opblame toolchain add torch-trt torch-tensorrt-rtx==2.14.0", "paddle": "it is not installed. Run: opblame toolchain add paddle paddlepaddle paddle2onnx packaging"}','{"opblame": "0.1.0", "onnxruntime": "1.32.0", "openvino": "2026.5.1", "tensorrt-rtx": "1.7.1.116", "planted": "1.0", "torch": "2.13.0+cpu"}',NULL,'bubblewrap','64c64fa71f5344ef916b64ae38e73eb7f4d5ba5248fb58878eee23ecc34d4669',0,'2026-12-29 06:28:07.136739','2026-12-29 06:29:12.395126');
CREATE TABLE workflow_events (
    workflow_uuid TEXT NOT NULL,
    key TEXT NOT NULL,
    value TEXT NOT NULL, "serialization" TEXT DEFAULT NULL,
    PRIMARY KEY (workflow_uuid, key),
    FOREIGN KEY (workflow_uuid) REFERENCES workflow_status(workflow_uuid)
        ON UPDATE CASCADE ON DELETE CASCADE
);
CREATE TABLE workflow_events_history (
    workflow_uuid TEXT NOT NULL,
    function_id INTEGER NOT NULL,
    key TEXT NOT NULL,
    value TEXT NOT NULL, "serialization" TEXT DEFAULT NULL,
    PRIMARY KEY (workflow_uuid, function_id, key),
    FOREIGN KEY (workflow_uuid) REFERENCES workflow_status(workflow_uuid)
        ON UPDATE CASCADE ON DELETE CASCADE
);
CREATE TABLE workflow_input (
    workflow_uuid TEXT NOT NULL PRIMARY KEY,
    inputs TEXT,
    retention_timestamp INTEGER NOT NULL DEFAULT (strftime('%s','now') * 1000)
);
INSERT INTO "workflow_input" VALUES('45a26c79f31cedf9-1fd58d2b','{"namedArgs":{},"positionalArgs":["45a26c79f31cedf9","45a26c79f31cedf9-1fd58d2b"]}',1798525687000);
INSERT INTO "workflow_input" VALUES('53ab8062b14b0724-e966c51f','{"namedArgs":{},"positionalArgs":["53ab8062b14b0724","53ab8062b14b0724-e966c51f"]}',1798525698000);
INSERT INTO "workflow_input" VALUES('454bea9b958f695c-6ff33459','{"namedArgs":{},"positionalArgs":["454bea9b958f695c","454bea9b958f695c-6ff33459"]}',1798525703000);
INSERT INTO "workflow_input" VALUES('ba227ae172f66ccb-9a390154','{"namedArgs":{},"positionalArgs":["ba227ae172f66ccb","ba227ae172f66ccb-9a390154"]}',1798525726000);
CREATE TABLE workflow_output (
    workflow_uuid TEXT NOT NULL PRIMARY KEY,
    output TEXT,
    error TEXT,
    retention_timestamp INTEGER NOT NULL DEFAULT (strftime('%s','now') * 1000)
);
INSERT INTO "workflow_output" VALUES('45a26c79f31cedf9-1fd58d2b','null',NULL,1798525698000);
INSERT INTO "workflow_output" VALUES('53ab8062b14b0724-e966c51f','null',NULL,1798525703000);
INSERT INTO "workflow_output" VALUES('454bea9b958f695c-6ff33459','null',NULL,1798525725000);
CREATE TABLE workflow_schedules (
    schedule_id TEXT PRIMARY KEY,
    schedule_name TEXT NOT NULL UNIQUE,
    workflow_name TEXT NOT NULL,
    workflow_class_name TEXT,
    schedule TEXT NOT NULL,
    status TEXT NOT NULL DEFAULT 'ACTIVE',
    context TEXT NOT NULL
, "last_fired_at" TEXT DEFAULT NULL, "automatic_backfill" BOOLEAN NOT NULL DEFAULT FALSE, "cron_timezone" TEXT DEFAULT NULL, "queue_name" TEXT DEFAULT NULL, "application_name" TEXT DEFAULT NULL, "object_name" TEXT DEFAULT NULL, "object_id" TEXT DEFAULT NULL, "queue_partition_key" TEXT DEFAULT NULL);
CREATE TABLE workflow_status (
    workflow_uuid TEXT PRIMARY KEY,
    status TEXT,
    name TEXT,
    authenticated_user TEXT,
    assumed_role TEXT,
    authenticated_roles TEXT,
    request TEXT,
    output TEXT,
    error TEXT,
    executor_id TEXT,
    created_at INTEGER NOT NULL DEFAULT (strftime('%s','now') * 1000),
    updated_at INTEGER NOT NULL DEFAULT (strftime('%s','now') * 1000),
    application_version TEXT,
    application_id TEXT,
    class_name TEXT DEFAULT NULL,
    config_name TEXT DEFAULT NULL,
    recovery_attempts INTEGER DEFAULT 0,
    queue_name TEXT,
    workflow_timeout_ms INTEGER,
    workflow_deadline_epoch_ms INTEGER,
    inputs TEXT,
    started_at_epoch_ms INTEGER,
    deduplication_id TEXT,
    priority INTEGER NOT NULL DEFAULT 0
, queue_partition_key TEXT, forked_from TEXT, "owner_xid" TEXT DEFAULT NULL, "parent_workflow_id" TEXT DEFAULT NULL, "serialization" TEXT DEFAULT NULL, "delay_until_epoch_ms" BIGINT DEFAULT NULL, "was_forked_from" BOOLEAN NOT NULL DEFAULT FALSE, "rate_limited" BOOLEAN NOT NULL DEFAULT FALSE, "completed_at" BIGINT, "attributes" TEXT, "schedule_name" TEXT, "debounce_deadline_epoch_ms" BIGINT DEFAULT NULL, "is_debounced" BOOLEAN NOT NULL DEFAULT FALSE, "application_name" TEXT DEFAULT NULL, "creator_xid" TEXT DEFAULT NULL, "suspend_key" TEXT DEFAULT NULL, "archive_pending" BOOLEAN DEFAULT NULL, "result_waiter_ids" TEXT DEFAULT NULL, "object_name" TEXT DEFAULT NULL, "object_id" TEXT DEFAULT NULL);
INSERT INTO "workflow_status" VALUES('45a26c79f31cedf9-1fd58d2b','SUCCESS','verify',NULL,NULL,NULL,NULL,NULL,NULL,'66670ed9393c',1798525687000,1798525698000,'1',NULL,NULL,NULL,1,'verify:onnxruntime+openvino+planted+pt2+tensorrt-network',NULL,NULL,NULL,1798525687000,NULL,2,NULL,NULL,NULL,NULL,'portable_json',NULL,0,0,1798525698000,'null',NULL,NULL,0,'opblame','607f19fe-74b4-4e86-83ac-c138fd9a43ed',NULL,NULL,NULL,NULL,NULL);
INSERT INTO "workflow_status" VALUES('53ab8062b14b0724-e966c51f','SUCCESS','verify',NULL,NULL,NULL,NULL,NULL,NULL,'66670ed9393c',1798525698000,1798525703000,'1',NULL,NULL,NULL,1,'verify:onnxruntime+openvino+planted+pt2+tensorrt-network',NULL,NULL,NULL,1798525698000,NULL,2,NULL,NULL,NULL,NULL,'portable_json',NULL,0,0,1798525703000,'null',NULL,NULL,0,'opblame','335b2c80-3730-4b7d-9f17-5815d2879617',NULL,NULL,NULL,NULL,NULL);
INSERT INTO "workflow_status" VALUES('454bea9b958f695c-6ff33459','SUCCESS','sweep',NULL,NULL,NULL,NULL,NULL,NULL,'66670ed9393c',1798525703000,1798525725000,'1',NULL,NULL,NULL,1,'verify:onnxruntime+openvino+planted+pt2+tensorrt-network',NULL,NULL,NULL,1798525703000,NULL,3,NULL,NULL,NULL,NULL,'portable_json',NULL,0,0,1798525725000,'null',NULL,NULL,0,'opblame','d1044580-e11f-43fd-96d6-37519a64f5e5',NULL,NULL,NULL,NULL,NULL);
INSERT INTO "workflow_status" VALUES('ba227ae172f66ccb-9a390154','ENQUEUED','verify',NULL,NULL,NULL,NULL,NULL,NULL,NULL,1798525726000,1798525726000,'1',NULL,NULL,NULL,0,'verify:onnxruntime+openvino+planted+pt2+tensorrt-network',NULL,NULL,NULL,NULL,NULL,2,NULL,NULL,NULL,NULL,'portable_json',NULL,0,0,NULL,'null',NULL,NULL,0,'opblame','5a274bea-41fd-416a-8813-d9fc7a062c71',NULL,NULL,NULL,NULL,NULL);
CREATE INDEX ix_blobs_project_sha256 ON blobs (project, sha256);
CREATE INDEX ix_blobs_used_at ON blobs (used_at);
CREATE INDEX ix_runs_created_at ON runs (created_at);
CREATE INDEX ix_runs_project_created_at ON runs (project, created_at);
CREATE INDEX ix_runs_project_request_digest ON runs (project, request_digest);
CREATE INDEX ix_runs_project_name_on_default_branch_created_at ON runs (project, name, on_default_branch, created_at);
CREATE INDEX ix_runs_status_created_at ON runs (status, created_at);
CREATE INDEX ix_runs_verdict_created_at ON runs (verdict, created_at);
CREATE INDEX ix_runs_name_created_at ON runs (name, created_at);
CREATE INDEX ix_runs_branch_created_at ON runs (branch, created_at);
CREATE INDEX ix_finding_ops_search ON finding_ops (op, created_at, run_id, position, project, branch, precision, target, severity, stage, kind);
CREATE INDEX ix_endpoints_project ON endpoints (project);
CREATE INDEX ix_checks_created_at ON checks (created_at);
CREATE INDEX ix_checks_due_at ON checks (due_at);
CREATE INDEX ix_checks_integration_id_slot ON checks (integration_id, slot);
CREATE INDEX ix_deliveries_created_at ON deliveries (created_at);
CREATE INDEX ix_deliveries_due_at ON deliveries (due_at);
CREATE INDEX ix_deliveries_endpoint_id ON deliveries (endpoint_id);
CREATE INDEX ix_sweeps_project_created_at ON sweeps (project, created_at);
CREATE INDEX ix_sweep_cases_of_sweep ON sweep_cases (sweep_id, version_id, op, name, outcome, suite);
CREATE INDEX ix_sweep_cases_standing ON sweep_cases (version_id, standing, op, name, outcome, suite);
CREATE INDEX ix_sweep_parts_created_at ON sweep_parts (created_at);
CREATE INDEX ix_sweep_parts_status ON sweep_parts (status);
CREATE INDEX ix_sweep_reproducers_sha256 ON sweep_reproducers (sha256);
CREATE INDEX workflow_status_created_at_index ON workflow_status (created_at);
CREATE INDEX idx_workflow_topic ON notifications (destination_uuid, topic);
CREATE INDEX "idx_workflow_status_delayed" ON "workflow_status" ("delay_until_epoch_ms") WHERE status = 'DELAYED';
CREATE INDEX "idx_workflow_status_forked_from" ON "workflow_status" ("forked_from") WHERE "forked_from" IS NOT NULL;
CREATE INDEX "idx_workflow_status_parent_workflow_id" ON "workflow_status" ("parent_workflow_id") WHERE "parent_workflow_id" IS NOT NULL;
CREATE UNIQUE INDEX "uq_workflow_status_dedup_id" ON "workflow_status" ("queue_name", "deduplication_id") WHERE "deduplication_id" IS NOT NULL;
CREATE INDEX "idx_workflow_status_pending" ON "workflow_status" ("created_at") WHERE "status" = 'PENDING';
CREATE INDEX "idx_workflow_status_failed" ON "workflow_status" ("status", "created_at") WHERE "status" IN ('ERROR', 'CANCELLED', 'MAX_RECOVERY_ATTEMPTS_EXCEEDED');
CREATE INDEX "idx_workflow_status_rate_limited" ON "workflow_status" ("queue_name", "started_at_epoch_ms") WHERE "rate_limited" = TRUE;
CREATE INDEX "idx_workflow_status_completed_at" ON "workflow_status" ("completed_at") WHERE "completed_at" IS NOT NULL;
CREATE INDEX "idx_workflow_status_started_at" ON "workflow_status" ("started_at_epoch_ms") WHERE "started_at_epoch_ms" IS NOT NULL;
CREATE INDEX "idx_workflow_status_schedule_name" ON "workflow_status" ("schedule_name") WHERE "schedule_name" IS NOT NULL;
CREATE UNIQUE INDEX "uq_application_versions_owner_version"
    ON application_versions ("application_name", "version_name")
    WHERE "application_name" IS NOT NULL;
CREATE UNIQUE INDEX "uq_application_versions_unclaimed_version"
    ON application_versions ("version_name")
    WHERE "application_name" IS NULL;
CREATE INDEX idx_workflow_input_retention
    ON workflow_input (retention_timestamp);
CREATE INDEX idx_workflow_output_retention
    ON workflow_output (retention_timestamp);
CREATE INDEX idx_operation_outputs_retention
    ON operation_outputs (retention_timestamp);
CREATE INDEX "idx_workflow_status_in_flight_v2" ON "workflow_status" ("queue_name", "status", "priority", "created_at", "application_name") WHERE "status" IN ('ENQUEUED', 'PENDING');
CREATE INDEX "idx_workflow_status_partition_dequeue_v3" ON "workflow_status" ("queue_name", "status", "queue_partition_key", "priority", "created_at", "workflow_uuid", "application_name") WHERE "status" IN ('ENQUEUED', 'PENDING') AND "queue_partition_key" IS NOT NULL;
CREATE INDEX "idx_operation_outputs_completed_at_function_name_v2" ON "operation_outputs" ("completed_at_epoch_ms", "function_name", "application_name");
CREATE INDEX "idx_application_versions_timestamp" ON "application_versions" ("version_timestamp" DESC);
CREATE INDEX "idx_application_versions_owner_timestamp" ON "application_versions" ("application_name", "version_timestamp" DESC);
CREATE INDEX "idx_workflow_status_suspended" ON "workflow_status" ("delay_until_epoch_ms") WHERE "status" = 'SUSPENDED';
CREATE INDEX "idx_workflow_status_deadline_v2" ON "workflow_status" ("workflow_deadline_epoch_ms") WHERE "status" IN ('ENQUEUED', 'PENDING', 'DELAYED', 'SUSPENDED') AND "workflow_deadline_epoch_ms" IS NOT NULL;
CREATE INDEX "idx_external_objects_store_created_at" ON "external_objects" ("store_id", "created_at");
CREATE INDEX "idx_workflow_status_archive_pending" ON "workflow_status" ("application_name", "completed_at", "workflow_uuid") WHERE "archive_pending" IS TRUE;
CREATE INDEX "idx_workflow_status_object" ON "workflow_status" ("object_name", "created_at", "application_name") WHERE "object_name" IS NOT NULL;
CREATE INDEX "idx_workflow_status_object_id" ON "workflow_status" ("object_id", "created_at", "application_name") WHERE "object_id" IS NOT NULL;
DELETE FROM "sqlite_sequence";
INSERT INTO "sqlite_sequence" VALUES('swept_versions',1);
COMMIT;
